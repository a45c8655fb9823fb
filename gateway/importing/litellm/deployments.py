"""From one of LiteLLM's deployments to a member of a model."""

import re
from collections.abc import Callable
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from saltgate.billing.prices.offers import ModelKind
from saltgate.gateway.importing.litellm.config import Config, Deployment, UnsetVariableError
from saltgate.gateway.importing.litellm.providers import Provider, provider_for, split_model
from saltgate.gateway.importing.litellm.values import Fields, Number, converted, fields_set

Count = Annotated[int, Meta(ge=0)]

_NOT_FOR_TEXT = re.compile(r"whisper|dall-e|gpt-image|moderation|\btts\b")
_ENCODERS: dict[str, ModelKind] = {"rerank": "reranking", "embedding": "embedding"}  # by LiteLLM's mode
_CREDENTIAL = "litellm_credential_name"


class UnusableError(Exception):
    """A deployment that Saltgate cannot serve. Its argument says why."""


class Prices(Struct, frozen=True, kw_only=True):
    input_cost_per_token: Number | None = None
    output_cost_per_token: Number | None = None
    cache_read_input_token_cost: Number | None = None


class Params(Prices, frozen=True):
    """What is read of `litellm_params`, but for the URL and the key."""

    model: str
    custom_llm_provider: str | None = None
    weight: Number | None = None
    rpm: Number | None = None
    tpm: Number | None = None
    order: int | None = None
    max_parallel_requests: Count | None = None
    stream_timeout: Number | None = None


class Info(Prices, frozen=True):
    """What is read of `model_info`."""

    id: str | int | None = None
    mode: str | None = None
    blocked: bool = False
    team_id: str | None = None
    access_groups: list[str] = []
    max_input_tokens: Count | None = None
    max_output_tokens: Count | None = None
    supports_function_calling: bool = False
    supports_response_schema: bool = False
    supports_reasoning: bool = False


class Member(NamedTuple):
    """`server` has the fields of an `UpstreamConfig` that do not depend on the other members."""

    provider: str
    params: Params
    info: Info
    server: Fields


def info_of(deployment: Deployment, config: Config, place: str) -> Info:
    return converted(_resolved(deployment.model_info, Info, config), Info, f"{place}: model_info")


def member_of(deployment: Deployment, config: Config, place: str, note: Callable[[str], None]) -> Member:
    """Raises `UnusableError`, or `UnsetVariableError` if only a variable is missing."""
    given, info = _with_credential(deployment.litellm_params, config), info_of(deployment, config, place)
    params = converted(_resolved(given, Params, config), Params, f"{place}: litellm_params")
    name, model = split_model(params.model, params.custom_llm_provider)
    _check_usable(deployment.model_name, model, info)
    kind = _encoder_kind(model, info)
    if name is None or (provider := provider_for(name, kind)) is None:
        which = f"the provider {name!r}" if name else "a provider that its model does not name"
        raise UnusableError(f"it needs {which}; if that has OpenAI's API, use openai/ and an api_base")
    url = provider.base_url(_api_base(given, provider, config))
    server = {"url": url, "model": model, "api_key": _api_key(given, provider, url, config, note)}
    if provider.has_own_api:
        note(f"It is called through the OpenAI-compatible API of {name}, which may lack some features.")
    read = (*Params.__struct_fields__, "api_base", "base_url", "api_key", _CREDENTIAL)
    unread = [
        f"litellm_params.{one}" for one, value in given.items() if one not in read and value is not None
    ]
    unread += [f"model_info.{one}" for one in fields_set(deployment.model_info, but=Info.__struct_fields__)]
    for field in unread:
        note(f"{field} has no equal.")
    if params.rpm or params.tpm:
        note("A deployment's rpm and tpm are not enforced. They set its share where none has a weight.")
    return Member(name, params, info, server | {"kind": provider.kind, "model_kind": kind})


def _resolved(given: Fields, schema: type[Struct], config: Config) -> Fields:
    return {name: config.resolved(given[name]) for name in schema.__struct_fields__ if name in given}


def _with_credential(params: Fields, config: Config) -> Fields:
    if not (name := params.get(_CREDENTIAL)):
        return params
    if (credential := config.credential(name)) is None:
        raise UnusableError(f"its {_CREDENTIAL} is not in the config's credential_list")
    return credential | params


def _check_usable(name: str, model: str, info: Info) -> None:
    if "*" in name + model:
        raise UnusableError("it is a wildcard; add each model by its name")
    if info.blocked:
        raise UnusableError("it is blocked")
    if info.team_id:
        raise UnusableError("it belongs to one team, and a model here is for every key that allows it")
    if info.mode not in ("chat", "completion", *_ENCODERS) and (
        info.mode or _NOT_FOR_TEXT.search(model.lower())
    ):
        raise UnusableError("it is not for chat, completions, embeddings or reranking")


def _encoder_kind(model: str, info: Info) -> ModelKind | None:
    """By its mode, which LiteLLM does not require, or else by its name."""
    by_name = "rerank" if "rerank" in model.lower() else "embedding" if "embed" in model.lower() else ""
    return _ENCODERS.get(info.mode or by_name)


def _api_base(given: Fields, provider: Provider, config: Config) -> str:
    if own := given.get("api_base") or given.get("base_url"):
        return str(config.resolved(own))
    if found := next(filter(None, map(config.environment.get, provider.url_variables)), provider.url):
        return found
    raise UnsetVariableError(f"{provider.prefixes[0]}_API_BASE")


def _api_key(
    given: Fields, provider: Provider, url: str, config: Config, note: Callable[[str], None]
) -> str | None:
    if own := given.get("api_key"):
        return str(config.resolved(own))
    for variable in provider.key_variables:
        if found := config.environment.get(variable):
            note(f"It has no api_key, so it takes the one in {variable}, as LiteLLM does.")
            return found
    if provider.has_own_api or (url == provider.url and urlsplit(url).scheme == "https"):
        raise UnsetVariableError(provider.key_variables[0])
    return None
