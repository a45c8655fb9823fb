"""Drops the oldest turns of a conversation that does not fit the context."""

from collections.abc import Sequence

from msgspec.structs import replace

from saltgate.engine.errors import ContextLengthError
from saltgate.engine.text.segments import Memory
from saltgate.gateway.backends.interface import Backend
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.prompts import Conversation, PartPosition

_MOST_KEPT_FOR_THE_REPLY = 4096  # tokens, if it has no limit of its own


async def truncated(
    request: InferenceRequest, backend: Backend, context: int | None, memory: Memory
) -> InferenceRequest:
    """The request with room for its reply. Its system messages, its last question and its last turn stay.

    Turns go in steps of up to a third of those that fit, so that the next few requests begin as this one
    does.
    """
    [conversation], sampling = request.prompts, request.sampling
    assert isinstance(conversation, Conversation)
    if context is None:
        request.omissions.add("truncation", "The model's context is not known here.")
        return request

    async def fits(candidate: Conversation, reply_tokens: int) -> bool:
        try:
            [prompt] = await backend.render([candidate], sampling, memory)
        except ContextLengthError:
            return False
        # An estimate takes four bytes for a token, and code has nearer three.
        tokens = prompt.tokens if prompt.estimate is None else prompt.estimate * 4 // 3
        return tokens + reply_tokens <= context

    if not (turns := _turns_to_spare(conversation)) or await fits(conversation, sampling.max_tokens or 1):
        return request
    reply_tokens = sampling.max_tokens or min(context // 8, _MOST_KEPT_FOR_THE_REPLY)
    fewest, most = 1, len(turns)
    while fewest < most:
        if await fits(_without(conversation, turns[: (middle := (fewest + most) // 2)]), reply_tokens):
            most = middle
        else:
            fewest = middle + 1
    step = 1 << max(((len(turns) - fewest) // 3).bit_length() - 1, 0)
    dropped = turns[: -(-fewest // step) * step]
    request.omissions.add("input", f"Its oldest {sum(map(len, dropped))} messages do not fit the context.")
    # With no room to spare, the next request will begin elsewhere, and would never read this one's lease.
    caching = replace(request.caching, implicit=request.caching.implicit and len(dropped) > fewest)
    return replace(request, prompts=[_without(conversation, dropped)], caching=caching)


def _turns_to_spare(conversation: Conversation) -> list[list[int]]:
    """The turns that may go, oldest first. Each has a message's index, and those of its calls' results."""
    roles = [message.role for message in conversation.messages]
    turns: list[list[int]] = []
    for index, role in enumerate(roles):
        if role == "tool" and turns:
            turns[-1].append(index)
        elif role != "system":
            turns.append([index])
    question = max((index for index, role in enumerate(roles) if role == "user"), default=None)
    return [turn for turn in turns[:-1] if turn[0] != question]


def _without(conversation: Conversation, turns: Sequence[list[int]]) -> Conversation:
    """Markers in the dropped messages go too. Every tool is listed, since what loaded it may be gone."""
    dropped = {index for turn in turns for index in turn}
    kept = [index for index in range(len(conversation.messages)) if index not in dropped]
    markers = [
        replace(marker, position=at._replace(message=kept.index(at.message)))
        if isinstance(at := marker.position, PartPosition)
        else marker
        for marker in conversation.markers
        if not (isinstance(marker.position, PartPosition) and marker.position.message in dropped)
    ]
    messages = [conversation.messages[index] for index in kept]
    return replace(conversation, messages=messages, markers=markers, unlisted_tools=())
