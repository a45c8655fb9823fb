"""A member of a model that is a server with OpenAI's API."""

from collections.abc import Sequence
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from saltgate.billing.accounts.limits import Weight
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import Label, checked_label
from saltgate.billing.core.urls import checked_http_url
from saltgate.billing.prices.offers import ModelKind, ModelOffer, ScheduledTier

ENGINE = "engine"
"""The name of the member that is Saltgate's own engine."""

Text = Annotated[str, Meta(min_length=1, max_length=4096)]
Priority = Annotated[int, Meta(ge=0, le=1000)]
Capacity = Annotated[int, Meta(ge=1, le=1_000_000)]
Isolation = Literal["salt", "tag", "none"]
KindName = Literal["vllm", "sglang", "llama.cpp", "ollama", "openai", "openrouter", "saltgate", "other"]

_NEVER_PASSED = frozenset(
    """model models messages prompt input_ids prompt_embeds chat_template documents
    n n_cmpl best_of max_tokens max_completion_tokens n_predict stream stream_options
    cache_salt extra_key cache_prompt n_cache_reuse id_slot kv_transfer_params
    session_id session_params service_tier truncate_prompt_tokens prediction response_fields""".split()  # noqa: SIM905
)


class UpstreamConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """An upstream, as the API and saltgate.toml give it.

    `url` is the base URL, `model` the upstream's own name for the model, and `tokenizer` a hub id or a
    folder. An `api_key` that is left out of a change stays as it is, and null removes it. It is never shown.
    `tiers` are those that it schedules by. Most servers take a `service_tier` and ignore it. `kind`,
    `model_kind`, `cache_isolation`, `max_model_len` and `takes_images` say what would otherwise be asked of
    the server. `pass_fields` are the fields of a caller's that Saltgate lacks and passes on, in place of its
    kind's own.

    Records and costs know it by its `name`, which is by default the URL's host and port. The members with the
    lowest `priority` share the requests by `weight`. Others get those that the first have no room for, by
    `max_requests`, or that they fail.
    """

    url: Text
    model: Label = ""
    api_key: Text | UnsetType | None = UNSET
    name: Label = ""
    weight: Weight = 1
    priority: Priority = 0
    max_requests: Capacity | None = None
    first_token_timeout_ms: Annotated[int, Meta(ge=1, le=600_000)] | None = None
    draining: bool = False
    tokenizer: Text | None = None
    tiers: tuple[ScheduledTier, ...] = ()
    kind: KindName | None = None
    model_kind: ModelKind | None = None
    cache_isolation: Isolation | None = None
    max_model_len: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    pass_fields: Annotated[tuple[Text, ...], Meta(max_length=200)] | None = None
    takes_images: bool | None = None

    def __post_init__(self) -> None:
        if names := sorted(_NEVER_PASSED.intersection(self.pass_fields or ())):
            raise ValueError(f"pass_fields cannot have {names[0]!r}, which gets past the bill or the cache")

    @property
    def offer(self) -> ModelOffer:
        return ModelOffer(self.tiers, has_leases=False)


def checked_upstreams(
    model: str, upstreams: Sequence[UpstreamConfig], known: Sequence[UpstreamConfig] = ()
) -> list[UpstreamConfig]:
    """The upstreams with their defaults filled in. One without a name takes that of its like in `known`.

    It never takes another's, since a cost and a key go with the name.
    """
    checked = [_checked(model, one, f"upstreams[{index}]") for index, one in enumerate(upstreams)]
    taken = [ENGINE, *(one.name for one in checked if one.name)]
    for index, one in enumerate(checked):
        if taken.count(one.name) > 1:
            raise InvalidInputError.of(f"upstreams[{index}].name", f"is another member's: {one.name!r}.")
    for index, one in enumerate(checked):
        alike = [old.name for old in known if (old.url, old.model) == (one.url, one.model)]
        if not one.name:
            host, reserved = urlsplit(one.url).netloc[:190], {old.name for old in known}.difference(alike)
            numbered = (f"{host}-{number}" for number in range(2, len(taken) + len(known) + 2))
            taken.append(next(n for n in (*alike, host, *numbered) if n not in taken and n not in reserved))
            checked[index] = replace(one, name=taken[-1])
    return checked


def _checked(model: str, upstream: UpstreamConfig, at: str) -> UpstreamConfig:
    what, param = f"the URL of the upstream {model!r}", f"{at}.url"
    parts = urlsplit(base := checked_http_url(upstream.url, what, param=param))
    if "@" in parts.netloc:
        raise InvalidInputError(f"{what} has a user in it; give an api_key instead", param=param)
    if parts.path.endswith(("/completions", "/embeddings", "/rerank")):
        raise InvalidInputError(f"{what} names a route; end it before that, usually at /v1", param=param)
    api_key = (upstream.api_key.strip() or None) if upstream.api_key else upstream.api_key
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        message = f"the api_key of the upstream {model!r} has a character that a header cannot hold"
        raise InvalidInputError(message, param=f"{at}.api_key")
    return replace(
        upstream,
        url=base if parts.path else f"{base}/v1",
        model=checked_label(upstream.model or model, f"{at}.model"),
        name=upstream.name and checked_label(upstream.name, f"{at}.name"),
        tokenizer=upstream.tokenizer and checked_label(upstream.tokenizer, f"{at}.tokenizer"),
        api_key=api_key,
    )
