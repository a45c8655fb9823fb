from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from engine.errors import InvalidRequestError
from engine.grammar.source import grammars_for
from engine.text.reader import ReplyReader
from engine.text.tokenizer import Tokenizer
from gateway.backends.interface import Conversation, Prompt, Rendered

_LEAST_COUNTED_TOKENS = 250_000


def tokenize(prompt: Prompt, tokenizer: Tokenizer, limit: int) -> Rendered:
    """This can take a while: call it off the event loop."""
    if not isinstance(prompt, Conversation):
        token_ids = tokenizer.encode(prompt, limit) if isinstance(prompt, str) else prompt
        return Rendered(token_ids, len(token_ids))
    places = [marker.place for marker in prompt.markers if marker.place]
    token_ids, offsets, layout = tokenizer.encode_chat_at(prompt, places, limit)
    offsets += [len(token_ids)] * (len(prompt.markers) - len(places))
    return Rendered(
        token_ids,
        len(token_ids),
        marker_offsets=offsets,
        grammars=grammars_for(prompt, layout),
        new_reader=partial(ReplyReader, layout, prompt.callable_tools, is_json=bool(prompt.answer)),
    )


def count_tokens(prompt: Conversation, tokenizer: Tokenizer, context: int) -> int:
    """Clients count to learn how much they must cut, so this goes well past the `context`."""
    with naming_the_field_of(prompt):
        return len(tokenizer.encode_chat_at(prompt, [], max(2 * context, _LEAST_COUNTED_TOKENS)).token_ids)


@contextmanager
def naming_the_field_of(prompt: Prompt) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        if error.param == "prompt" and isinstance(prompt, Conversation):
            error.param = "messages"
        raise
