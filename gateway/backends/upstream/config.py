from typing import Annotated

from msgspec import Meta, Struct

from saltgate.billing.prices.offers import ModelOffer, ScheduledTier

Text = Annotated[str, Meta(min_length=1)]


class UpstreamConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """An upstream's table in saltgate.toml.

    `url` is the base URL, `model` the upstream's own name for it, and `tokenizer` a hub id or a folder.
    `tiers` are those that it schedules by. Most servers take a `service_tier` and ignore it.
    """

    url: Text
    model: Text
    api_key: Text | None = None
    tokenizer: Text | None = None
    tiers: tuple[ScheduledTier, ...] = ()

    @property
    def offer(self) -> ModelOffer:
        return ModelOffer(self.tiers, has_leases=False)
