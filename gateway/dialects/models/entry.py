"""What a caller is told of a model, in any format. It has nothing of members, sources or costs."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.core.amounts import Amount
from saltgate.billing.models.listing import Feature, ModelListing, Precision
from saltgate.billing.prices.schemas import Price
from saltgate.gateway.backends.capabilities import FEATURES, SAMPLING_FIELDS, Capabilities
from saltgate.gateway.models.model import ServedModel
from saltgate.gateway.models.registry import ModelRegistry


@dataclass(frozen=True)
class ModelEntry:
    """`successor` is named only to a caller who can use it."""

    model: ServedModel
    price: Price
    aliases: list[str]
    successor: str | None

    @property
    def id(self) -> str:
        return self.model.name

    @property
    def listing(self) -> ModelListing:
        return self.model.definition.listing

    @property
    def display_name(self) -> str:
        return self.listing.display_name or self.id

    @property
    def created(self) -> int:
        return int(self.model.created_at.timestamp())

    @property
    def retires_at(self) -> datetime | None:
        return (moment := self.model.definition.retires_at) and moment.astimezone(UTC)

    @property
    def deprecation_date(self) -> str | None:
        """OpenRouter takes whole hours. This rounds down, so that it stops sending in time."""
        return f"{self.retires_at:%Y-%m-%dT%H}:00:00Z" if self.retires_at else None

    @property
    def is_ready(self) -> bool:
        """An outage does not count: on this, OpenRouter hides the model."""
        return bool(self.model.members) and not self.model.definition.draining

    @property
    def generates(self) -> bool:
        return self.model.kind in (None, "generation") and self.price.per_million.output is not None

    @property
    def input_modalities(self) -> list[str]:
        return ["text", "image"] if self._capabilities.takes_images else ["text"]

    @property
    def max_output_length(self) -> int | None:
        if not self.generates:
            return None
        return min(filter(None, (self.listing.max_output_length, self.model.max_model_len)), default=None)

    @property
    def quantization(self) -> Precision | None:
        return self.listing.quantization or self._capabilities.precision

    @property
    def features(self) -> list[Feature]:
        """Those that the operator states, or else those that are known. Never one that is known to lack."""
        stated = self._capabilities.has if self.listing.features is None else self.listing.features
        return [one for one in FEATURES if one in stated and one not in self._capabilities.lacks]

    @property
    def sampling_fields(self) -> list[str]:
        return [one for one in SAMPLING_FIELDS if one in self._capabilities.has]

    @cached_property
    def _capabilities(self) -> Capabilities:
        return self.model.capabilities


def entries_for(models: ModelRegistry, caller: Caller) -> dict[str, ModelEntry]:
    served, prices, entries = models.served, models.prices_for(caller), {}
    for name, price in prices.items():
        definition = served[name].definition
        aliases = [alias for alias in definition.aliases if models.aliases.get(alias) == name]
        successor = definition.successor if definition.successor in prices else None
        entries[name] = ModelEntry(served[name], price, aliases, successor)
    return entries


def per_token(rate: Amount) -> str:
    return str(rate.per_million(1))
