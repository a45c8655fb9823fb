"""Renders a request's prompts, and fits them and the reply into the context where the request allows that."""

from msgspec.structs import replace

from saltgate.engine.errors import ContextLengthError
from saltgate.gateway.backends.interface import Backend, Rendered
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.prompts import CacheMarker, Conversation, PartPosition

_MOST_KEPT_FOR_THE_REPLY = 4096  # tokens, when a conversation is truncated and its reply has no limit


async def render(request: InferenceRequest, backend: Backend) -> tuple[InferenceRequest, list[Rendered]]:
    """Returns the request as it is to run, and its rendered prompts."""
    context = backend.max_model_len
    if request.may_truncate and context:
        request = await _truncated(request, backend, context)
    sampling = request.sampling
    if request.fits_context and sampling.max_tokens and context:
        [prompt] = prompts = await backend.render(request.prompts, replace(sampling, max_tokens=None))
        room = context - prompt.tokens
        if prompt.estimate is None and max(sampling.min_tokens, 1) <= room < sampling.max_tokens:
            request = replace(request, sampling=replace(sampling, max_tokens=room))
    else:
        prompts = await backend.render(request.prompts, sampling)
    request.omissions.add_all(prompts[0].ignored)
    return request, prompts


async def _truncated(request: InferenceRequest, backend: Backend, context: int) -> InferenceRequest:
    """The request without the fewest of its oldest messages that leave room. The system text stays."""
    [conversation], sampling = request.prompts, request.sampling
    assert isinstance(conversation, Conversation)

    async def fits(candidate: Conversation, reply_tokens: int) -> bool:
        try:
            [prompt] = await backend.render([candidate], sampling)
        except ContextLengthError:
            return False
        # An estimate takes four bytes for a token, and code has nearer three.
        return (
            prompt.tokens if prompt.estimate is None else prompt.estimate * 4 // 3
        ) + reply_tokens <= context

    roles = [message.role for message in conversation.messages]
    first = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
    stops = [index for index in range(first + 1, len(roles)) if roles[index] != "tool"]
    if not stops or await fits(conversation, sampling.max_tokens or 1):
        return request
    reply_tokens = sampling.max_tokens or min(context // 8, _MOST_KEPT_FOR_THE_REPLY)
    low, high = 0, len(stops) - 1
    while low < high:
        middle = (low + high) // 2
        if await fits(_without(conversation, range(first, stops[middle])), reply_tokens):
            high = middle
        else:
            low = middle + 1
    dropped = range(first, stops[low])
    request.omissions.add("input", f"The oldest {len(dropped)} of its messages do not fit the context.")
    return replace(request, prompts=[_without(conversation, dropped)])


def _without(conversation: Conversation, dropped: range) -> Conversation:
    """Markers in the dropped messages go too. Every tool is listed, since what loaded it may be gone."""
    markers: list[CacheMarker] = []
    for marker in conversation.markers:
        if not isinstance(at := marker.position, PartPosition) or at.message < dropped.start:
            markers.append(marker)
        elif at.message not in dropped:
            markers.append(replace(marker, position=at._replace(message=at.message - len(dropped))))
    messages = [message for index, message in enumerate(conversation.messages) if index not in dropped]
    return replace(conversation, messages=messages, markers=markers, loaded_tools=())
