"""An upstream's list of models, which shows that it is up, and usually what kind of server it is."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple, get_args

from saltgate.billing.models.upstreams import KindName, UpstreamConfig
from saltgate.engine.messages import ModelKind
from saltgate.gateway.backends.upstream import wire
from saltgate.gateway.backends.upstream.client import UpstreamClient, whole_body
from saltgate.gateway.backends.upstream.kinds import KINDS, ServerKind

PROBE_HEADERS = {"x-saltgate-probe": "1"}

_PATIENCE_SECONDS = 10
_KINDS_BY_OWNER: dict[str | None, KindName] = {
    "vllm": "vllm",
    "sglang": "sglang",
    "llamacpp": "llama.cpp",
    "library": "ollama",
    "saltgate": "saltgate",
    "openai-internal": "openai",
}


class Listing(NamedTuple):
    """`context` and `model_kind` are the configured model's. With a `problem`, it refused or failed."""

    names: list[str]
    has_the_model: bool
    kind: ServerKind
    context: int | None
    problem: str | None
    status: int
    model_kind: ModelKind | None


async def list_models(client: UpstreamClient, config: UpstreamConfig) -> Listing:
    """Raises one of `EXCHANGE_ERRORS` if the server does not answer. It need not list any model."""
    async with asyncio.timeout(_PATIENCE_SECONDS):
        async with await client.send("/models", PROBE_HEADERS) as answer:
            body = await whole_body(answer)
    problem = None
    if answer.status in (401, 403):
        problem = f"it answered with status {answer.status}; check its api_key"
    elif answer.status >= 500 and answer.status != 501:
        problem = f"it answered with status {answer.status}"
    models = wire.read_models(body) or []
    kind = KINDS[config.kind or _kind_of(models, answer.headers)]
    answers_to_any_name = kind.name == "llama.cpp" and len(models) == 1
    own = [model for model in models if model.id == config.model or answers_to_any_name]
    context = config.max_model_len or (own[0].context if own else None)
    model_kind = own[0].kind if own and own[0].kind in get_args(ModelKind) else None
    return Listing(
        [model.id for model in models], bool(own), kind, context, problem, answer.status, model_kind
    )


def _kind_of(models: list[wire.ListedModel], headers: Mapping[str, str]) -> KindName:
    if "openai-version" in headers or any(model.lifecycle_status for model in models):
        return "openai"
    if any(model.canonical_slug for model in models):
        return "openrouter"
    kinds = {_KINDS_BY_OWNER[model.owned_by] for model in models if model.owned_by in _KINDS_BY_OWNER}
    return kinds.pop() if len(kinds) == 1 else "other"
