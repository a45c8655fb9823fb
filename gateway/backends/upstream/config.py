from typing import Annotated, Literal

from msgspec import Meta, Struct

from saltgate.billing.prices.offers import ModelOffer, ScheduledTier
from saltgate.gateway.backends.upstream.kinds import KindName

Text = Annotated[str, Meta(min_length=1)]
Isolation = Literal["salt", "tag", "none"]

_NEVER_PASSED = frozenset(
    (
        *(
            "model",
            "models",
            "messages",
            "prompt",
            "input_ids",
            "prompt_embeds",
            "chat_template",
            "documents",
        ),
        *(
            "n",
            "n_cmpl",
            "best_of",
            "max_tokens",
            "max_completion_tokens",
            "n_predict",
            "stream",
            "stream_options",
        ),
        *("cache_salt", "extra_key", "cache_prompt", "n_cache_reuse", "id_slot", "kv_transfer_params"),
        *(
            "session_id",
            "session_params",
            "service_tier",
            "truncate_prompt_tokens",
            "prediction",
            "response_fields",
        ),
    )
)


class UpstreamConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """An upstream's table in saltgate.toml.

    `url` is the base URL, `model` the upstream's own name for it, and `tokenizer` a hub id or a folder.
    `tiers` are those that it schedules by. Most servers take a `service_tier` and ignore it.
    `kind`, `cache_isolation` and `max_model_len` say what would otherwise be asked of the server.
    `pass_fields` are the fields of a caller's that Saltgate lacks and passes on, in place of its kind's own.
    """

    url: Text
    model: Text
    api_key: Text | None = None
    tokenizer: Text | None = None
    tiers: tuple[ScheduledTier, ...] = ()
    kind: KindName | None = None
    cache_isolation: Isolation | None = None
    max_model_len: Annotated[int, Meta(ge=1)] | None = None
    pass_fields: tuple[Text, ...] | None = None

    def __post_init__(self) -> None:
        if names := sorted(_NEVER_PASSED.intersection(self.pass_fields or ())):
            raise ValueError(f"pass_fields cannot have {names[0]!r}, which gets past the bill or the cache")

    @property
    def offer(self) -> ModelOffer:
        return ModelOffer(self.tiers, has_leases=False)
