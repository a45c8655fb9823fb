"""From a prompt to token ids, for the engine and for an upstream whose tokenizer is known."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.grammar.source import grammars_for
from saltgate.engine.text.reader import ReplyReader
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.interface import Rendered
from saltgate.gateway.prompts import Conversation, Prompt

_LEAST_COUNTED_TOKENS = 250_000


def tokenize(prompt: Prompt, tokenizer: Tokenizer, limit: int) -> Rendered:
    """Renders a prompt to token ids. That can take a while, so call it off the event loop."""
    if not isinstance(prompt, Conversation):
        token_ids = tokenizer.encode(prompt, limit) if isinstance(prompt, str) else prompt
        return Rendered(token_ids, len(token_ids))
    chat, positions = (
        prompt.chat,
        [prompt.position_in_chat(one.position) for one in prompt.markers if one.position],
    )
    token_ids, offsets, layout = tokenizer.encode_chat_at(chat, positions, limit)
    offsets += [len(token_ids)] * (len(prompt.markers) - len(positions))
    return Rendered(
        token_ids,
        len(token_ids),
        marker_offsets=offsets,
        grammars=grammars_for(chat, layout),
        new_reader=partial(ReplyReader, layout, chat.callable_tools, is_json=bool(prompt.answer)),
        opens_turn=not prompt.continues,
    )


def count_tokens(prompt: Conversation, tokenizer: Tokenizer, context: int) -> int:
    """Clients count to learn how much they must cut, so this goes well past the `context`."""
    with naming_the_field_of(prompt):
        limit = max(2 * context, _LEAST_COUNTED_TOKENS)
        return len(tokenizer.encode_chat_at(prompt.chat, [], limit).token_ids)


@contextmanager
def naming_the_field_of(prompt: Prompt) -> Iterator[None]:
    """Makes an error about a conversation name `messages`, where the engine says `prompt`."""
    try:
        yield
    except InvalidRequestError as error:
        if error.param == "prompt" and isinstance(prompt, Conversation):
            error.param = "messages"
        raise
