"""From a prompt to token ids, for the engine and for an upstream whose tokenizer is known."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.grammar.source import grammar_for_constraint, grammars_for
from saltgate.engine.sampling_params import OutputConstraint
from saltgate.engine.text.channel_reader import reader_for
from saltgate.engine.text.chat import Chat
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.interface import Rendered
from saltgate.gateway.errors import conflicting, invalid
from saltgate.gateway.prompts import Conversation, Prompt

_LEAST_COUNTED_TOKENS = 250_000


def tokenize(
    prompt: Prompt, tokenizer: Tokenizer, limit: int, constraint: OutputConstraint | None = None
) -> Rendered:
    """Renders a prompt to token ids. That can take a while, so call it off the event loop."""
    if not isinstance(prompt, Conversation):
        token_ids = tokenizer.encode(prompt, limit) if isinstance(prompt, str) else prompt
        grammars = [grammar_for_constraint(constraint)] if constraint else []
        return Rendered(token_ids, len(token_ids), grammars=grammars)
    chat = prompt.chat
    if constraint:
        _check_fit(constraint, chat)
    positions = [prompt.position_in_chat(one.position) for one in prompt.markers if one.position]
    encoded = tokenizer.encode_chat_at(chat, positions, limit)
    token_ids, layout = encoded.token_ids, encoded.layout
    if constraint:  # only a trigger tells a call from text that may have any form
        layout = replace(layout, calls=replace(layout.calls, needs_trigger=True))
    return Rendered(
        token_ids,
        len(token_ids),
        marker_offsets=encoded.offsets + [len(token_ids)] * (len(prompt.markers) - len(positions)),
        grammars=grammars_for(chat, layout, constraint),
        new_reader=partial(reader_for, layout, chat.callable_tools, is_json=bool(chat.answer or constraint)),
        opens_turn=not prompt.continues,
        ignored=encoded.ignored,
        images=encoded.images,
    )


def _check_fit(constraint: OutputConstraint, chat: Chat) -> None:
    param = constraint.param
    if chat.answer:
        raise conflicting(param, chat.answer.param)
    if chat.continues and constraint.kind == "json":
        message = f"'{param}' makes a whole JSON value, so it cannot continue the assistant's last message."
        raise invalid(param, message)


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
