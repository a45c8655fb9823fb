from collections.abc import Iterator
from contextlib import contextmanager

from engine.errors import InvalidRequestError
from engine.text.tokenizer import Tokenizer
from gateway.backends.interface import Conversation, Prompt


def tokenize(prompt: Prompt, tokenizer: Tokenizer, limit: int) -> list[int]:
    """This can take a while: call it off the event loop."""
    if isinstance(prompt, Conversation):
        return tokenizer.encode_chat(prompt.messages, limit)
    return tokenizer.encode(prompt, limit) if isinstance(prompt, str) else prompt


@contextmanager
def naming_the_field_of(prompt: Prompt) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        if error.param == "prompt" and isinstance(prompt, Conversation):
            error.param = "messages"
        raise
