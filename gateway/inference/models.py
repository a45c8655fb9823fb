"""The models that a worker serves, and which of them a caller may use at what price."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.core.clock import Clock
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.tiers import Tier
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.backends.interface import Backend
from saltgate.gateway.errors import ApiError
from saltgate.gateway.omissions import Omissions
from saltgate.gateway.prompts import Conversation


@dataclass(frozen=True)
class ModelRegistry:
    backends: Mapping[str, Backend]
    aliases: Mapping[str, str]
    catalog: Catalog
    clock: Clock

    def served_name(self, caller: Caller, name: str) -> str:
        """Resolves an alias. Limits, prices, leases and records know only the served name."""
        if (served := self.aliases.get(name, name)) not in self.backends:
            raise self.unknown_model(caller, name)
        return served

    def unknown_model(self, caller: Caller, name: str) -> ApiError:
        message = f"The model {name[:200]!r} does not exist. {self._available_to(caller)}"
        return ApiError(404, "model_not_found", message, param="model")

    def check_allowed(self, caller: Caller, model: str) -> None:
        if not caller.may_use(model):
            owner = "key" if caller.tenant.limits.allows(model) else "tenant"
            message = f"This {owner} may not use the model {model!r}. {self._available_to(caller)}"
            raise ApiError(403, "model_not_allowed", message, param="model")

    def prices_for(self, caller: Caller) -> dict[str, Price]:
        """The price of each model that the caller can use, with only what is on sale."""
        now = self.clock()
        return {
            name: backend.offer.part_of(price)
            for name, backend in self.backends.items()
            if caller.may_use(name) and (price := self.catalog.prices.in_force(name, caller.tenant, now))
        }

    def price_at(self, now: datetime, caller: Caller, model: str, tier: Tier) -> Price:
        """The price that a request is admitted at. Raises `ApiError` if the model or the tier is off sale."""
        if (price := self.catalog.prices.in_force(model, caller.tenant, now)) is None:
            currency = caller.tenant.currency
            message = f"The model {model!r} has no price in {currency}; ask the operator to set one."
            raise ApiError(403, "model_not_priced", message, param="model")
        if tier != "default" and self.backends[model].offer.part_of(price).tier_multipliers.of(tier) is None:
            message = f"The {tier} tier is not on sale for the model {model!r}."
            raise ApiError(400, "tier_not_offered", message, param="service_tier")
        return price

    async def count_tokens(
        self, caller: Caller, name: str, prompt: Conversation, omissions: Omissions
    ) -> int:
        """The prompt tokens that a request would be billed for. This is free, and leaves no record."""
        self.check_allowed(caller, model := self.served_name(caller, name))
        omissions.fields_to_pass(self.backends[model].passed_fields)
        return await self.backends[model].count_tokens(prompt)

    def _available_to(self, caller: Caller) -> str:
        return f"Available models: {', '.join(self.prices_for(caller)) or 'none'}."
