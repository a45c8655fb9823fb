"""Renders a request's prompts, and fits them and the reply into the context where the request allows that."""

from msgspec.structs import replace

from saltgate.gateway.backends.interface import Backend, Rendered
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.inference.truncation import truncated


async def render(request: InferenceRequest, backend: Backend) -> tuple[InferenceRequest, list[Rendered]]:
    """Returns the request as it is to run, and its rendered prompts."""
    context = backend.max_model_len
    if request.may_truncate:
        request = await truncated(request, backend)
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
