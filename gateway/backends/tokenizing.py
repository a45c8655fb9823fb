"""From a prompt to token ids, for the engine and for an upstream whose tokenizer is known."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.grammar.source import grammar_for_constraint, grammars_for
from saltgate.engine.sampling_params import OutputConstraint
from saltgate.engine.text.channel_reader import reader_for
from saltgate.engine.text.chat import Chat
from saltgate.engine.text.pending import Pending, ready
from saltgate.engine.text.segments import Memory
from saltgate.engine.text.tokenizer import EncodedChat, Tokenizer
from saltgate.gateway.backends.interface import Rendered
from saltgate.gateway.errors import conflicting, invalid
from saltgate.gateway.fairness import requester
from saltgate.gateway.prompts import Conversation, Prompt, ReasoningPart, TextPart

T = TypeVar("T")

_LEAST_COUNTED_TOKENS = 250_000

# The most that the event loop takes on, of which each is usually a few milliseconds of work at most.
_INLINE_NEW_BYTES = 8 * 1024
_INLINE_CHARACTERS = 256 * 1024
_INLINE_TOKEN_IDS = 32 * 1024
_INLINE_PARTS = 256  # each counts again for each cache marker, since the template runs again for that
_INLINE_TURN_MARKERS = 256


async def tokenized(
    prompts: Sequence[Prompt], tokenizer: Tokenizer, begin: Callable[[], Pending[T]], *, is_plain: bool = True
) -> T:
    """Does the work that `begin` begins on the prompts: on the event loop if it is little, else in a thread.

    How much text is new is known only once the template has run. Unless the request `is_plain`, it has
    settings that take a while by themselves.
    """
    asker = requester.current()
    with _naming_the_field_of(prompts[0]):
        if not (
            is_plain and len(prompts) == 1 and asker.may_use_the_loop and _is_light(prompts[0], tokenizer)
        ):
            return await asker.in_thread(lambda: begin().finish())
        pending = asker.on_the_loop(begin)
        if pending.new_bytes > _INLINE_NEW_BYTES:
            return await asker.in_thread(pending.finish)
        return asker.on_the_loop(pending.finish)


def begin_rendering(
    prompt: Prompt,
    tokenizer: Tokenizer,
    limit: int,
    memory: Memory,
    constraint: OutputConstraint | None = None,
) -> Pending[Rendered]:
    if not isinstance(prompt, Conversation):
        grammars = [grammar_for_constraint(constraint)] if constraint else []
        token_ids = tokenizer.begin(prompt, limit, memory) if isinstance(prompt, str) else ready(prompt)
        return token_ids.then(lambda ids: Rendered(ids, len(ids), grammars=grammars))
    if constraint:
        _check_fit(constraint, prompt.chat)
    positions = [prompt.position_in_chat(one.position) for one in prompt.markers if one.position]
    encoded = tokenizer.begin_chat(prompt.chat, positions, limit, memory)
    return encoded.then(partial(_rendered, prompt, constraint))


async def count_tokens(prompt: Conversation, tokenizer: Tokenizer, context: int, memory: Memory) -> int:
    """Clients count to learn how much they must cut, so this goes well past the `context`."""
    limit = max(2 * context, _LEAST_COUNTED_TOKENS)
    encoded = await tokenized(
        [prompt], tokenizer, lambda: tokenizer.begin_chat(prompt.chat, [], limit, memory)
    )
    return len(encoded.token_ids)


def _rendered(prompt: Conversation, constraint: OutputConstraint | None, encoded: EncodedChat) -> Rendered:
    chat, token_ids, layout = prompt.chat, encoded.token_ids, encoded.layout
    if constraint:  # only a trigger tells a call from text that may have any form
        layout = replace(layout, calls=replace(layout.calls, needs_trigger=True))
    return Rendered(
        token_ids,
        len(token_ids),
        marker_offsets=encoded.offsets + [len(token_ids)] * (len(prompt.markers) - len(encoded.offsets)),
        grammars=grammars_for(chat, layout, constraint),
        new_reader=partial(reader_for, layout, chat.callable_tools, is_json=bool(chat.answer or constraint)),
        opens_turn=not prompt.continues,
        ignored=encoded.ignored,
        images=encoded.images,
    )


def _is_light(prompt: Prompt, tokenizer: Tokenizer) -> bool:
    """Whether all but its tokenizing is quick. Schemas, calls and images may not be, however small."""
    if isinstance(prompt, list):
        return len(prompt) <= _INLINE_TOKEN_IDS
    if isinstance(prompt, Conversation) and not _is_a_few_texts(prompt):
        return False
    texts = [prompt] if isinstance(prompt, str) else prompt.chat.texts()
    is_short = sum(map(len, texts)) <= _INLINE_CHARACTERS
    return is_short and not tokenizer.has_more_markers(_INLINE_TURN_MARKERS, texts)


def _is_a_few_texts(prompt: Conversation) -> bool:
    most = _INLINE_PARTS // (1 + len(prompt.markers))
    if prompt.tools or prompt.answer or len(prompt.messages) > most:
        return False
    kinds = [type(part) for message in prompt.messages for part in message.parts]
    has_only_switches = all(isinstance(one, bool) for one in prompt.template_options.values())
    return has_only_switches and len(kinds) <= most and {TextPart, ReasoningPart}.issuperset(kinds)


def _check_fit(constraint: OutputConstraint, chat: Chat) -> None:
    param = constraint.param
    if chat.answer:
        raise conflicting(param, chat.answer.param)
    if chat.continues and constraint.kind == "json":
        message = f"'{param}' makes a whole JSON value, so it cannot continue the assistant's last message."
        raise invalid(param, message)


@contextmanager
def _naming_the_field_of(prompt: Prompt) -> Iterator[None]:
    """Makes an error about a conversation name `messages`, where the engine says `prompt`."""
    try:
        yield
    except InvalidRequestError as error:
        if error.param == "prompt" and isinstance(prompt, Conversation):
            error.param = "messages"
        raise
