"""Renders a request for a member, and fits it into the model's context where the request allows that."""

from typing import cast

from msgspec.structs import replace

from saltgate.engine.text.segments import Memory
from saltgate.gateway.backends.interface import Backend, Rendered
from saltgate.gateway.backends.showing import as_shown
from saltgate.gateway.encoding import Encoding, Input, wrong_route
from saltgate.gateway.fairness import requester
from saltgate.gateway.inference.grammars import GrammarTrials
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.inference.truncation import truncated
from saltgate.gateway.models.member import Member
from saltgate.gateway.models.model import ServedModel
from saltgate.gateway.models.target import Target
from saltgate.gateway.prompts import Conversation

_BYTES_A_NUMBER = 4
_MOST_HELD_BYTES = 64 * 2**20  # so that any one request fits a tenant's share


async def render(
    request: InferenceRequest, model: ServedModel, member: Member, trials: GrammarTrials, memory: Memory
) -> tuple[InferenceRequest, Target]:
    """Returns the request as it is to run there, and its rendered prompts."""
    if request.model != model.name:
        request = replace(request, model=model.name)
    if request.encoding:
        return request, await _for_an_encoder(request, request.encoding, model, member)
    first = (model.engine or member).backend
    request = await _with_images_for(request, member.backend)
    if request.may_truncate:
        request = await truncated(request, first, model.max_model_len, memory)
    request, prompts = await _fitted(request, first, memory)
    for_the_engine = prompts if model.engine else None
    if member.backend is not first:
        request, prompts = await _fitted(request, member.backend, memory)
    request.omissions.add_all(prompts[0].ignored)
    passed_fields = request.omissions.fields_to_pass(member.backend.passed_fields)
    if grammar := await trials.choose(prompts[0].grammars):
        request.omissions.add_all(grammar.ignored)
    return request, Target(model, member, prompts, for_the_engine, passed_fields, grammar, memory)


async def _with_images_for(request: InferenceRequest, backend: Backend) -> InferenceRequest:
    if not (isinstance(prompt := request.prompts[0], Conversation) and prompt.all_images):
        return request
    return replace(request, prompts=[await as_shown(prompt, backend, request.omissions)])


async def _for_an_encoder(
    request: InferenceRequest, encoding: Encoding, model: ServedModel, member: Member
) -> Target:
    if (encoder := member.backend.encoder) is None:
        raise wrong_route(f"The model {model.name!r}", "generation")
    inputs = await encoder.render_inputs(cast(list[Input], request.prompts), encoding)
    # A few kilobytes of inputs can ask for many megabytes of vectors, and an answer cannot be refused.
    numbers = len(request.prompts) * (encoding.dimensions or encoder.dimensions or 1)
    requester.current().hold_copies(min(numbers * _BYTES_A_NUMBER, _MOST_HELD_BYTES))
    if model.misfit_of(member):  # its sample may have come only now
        raise model.unavailable()
    passed_fields = request.omissions.fields_to_pass(member.backend.passed_fields)
    return Target(model, member, [inputs], None, passed_fields, None)


async def _fitted(
    request: InferenceRequest, backend: Backend, memory: Memory
) -> tuple[InferenceRequest, list[Rendered]]:
    """The request with a `max_tokens` that there is room for, if it allows that, and its rendered prompts."""
    sampling, context = request.sampling, backend.max_model_len
    if not (request.fits_context and sampling.max_tokens and context):
        return request, await backend.render(request.prompts, sampling, memory)
    [prompt] = prompts = await backend.render(request.prompts, replace(sampling, max_tokens=None), memory)
    room = context - prompt.tokens
    if prompt.estimate is None and max(sampling.min_tokens, 1) <= room < sampling.max_tokens:
        request = replace(request, sampling=replace(sampling, max_tokens=room))
    return request, prompts
