from collections.abc import Iterator
from contextlib import contextmanager

from engine.errors import InvalidRequestError
from engine.text.tokenizer import Tokenizer
from gateway.backends.interface import Conversation, Prompt, Rendered


def tokenize(prompt: Prompt, tokenizer: Tokenizer, limit: int) -> Rendered:
    """This can take a while: call it off the event loop."""
    if not isinstance(prompt, Conversation):
        token_ids = tokenizer.encode(prompt, limit) if isinstance(prompt, str) else prompt
        return Rendered(token_ids, len(token_ids))
    places = [marker.place for marker in prompt.markers if marker.place]
    token_ids, offsets = tokenizer.encode_chat_at(prompt.messages, places, limit)
    offsets += [len(token_ids)] * (len(prompt.markers) - len(places))
    return Rendered(token_ids, len(token_ids), marker_offsets=offsets)


@contextmanager
def naming_the_field_of(prompt: Prompt) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        if error.param == "prompt" and isinstance(prompt, Conversation):
            error.param = "messages"
        raise
