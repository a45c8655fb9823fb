"""Which of a worker's models a name leads to, and whether and at what price a caller may use it."""

from dataclasses import dataclass, field
from datetime import datetime

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.core.clock import Clock
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.tiers import Tier
from saltgate.billing.workers.catalog import Catalog
from saltgate.engine.messages import ModelKind
from saltgate.engine.text.segments import Memory
from saltgate.gateway.backends.prompt_memory import PromptMemory
from saltgate.gateway.backends.showing import as_shown
from saltgate.gateway.encoding import check_kind
from saltgate.gateway.errors import ApiError
from saltgate.gateway.models.live import LiveModels
from saltgate.gateway.models.member import able_to_show
from saltgate.gateway.models.model import ServedModel
from saltgate.gateway.omissions import Omissions
from saltgate.gateway.prompts import CacheOptions, Conversation


@dataclass(frozen=True)
class ModelRegistry:
    live: LiveModels
    catalog: Catalog
    clock: Clock
    memory: PromptMemory = field(default_factory=PromptMemory)

    @property
    def served(self) -> dict[str, ServedModel]:
        """Those that have not retired."""
        now = self.clock()
        return {name: one for name, one in self.live.by_name.items() if not one.definition.is_retired(now)}

    @property
    def aliases(self) -> dict[str, str]:
        return self.live.aliases

    def find(self, name: str) -> ServedModel | None:
        """The model that serves a name now, by way of an alias and of successors."""
        models = self.live.by_name
        model = models.get(self.live.aliases.get(name, name))
        for _ in models:  # successors that go on for longer lead in a circle
            if not (model and model.definition.retires_at and model.definition.is_retired(self.clock())):
                return model
            model = models.get(model.definition.successor or "")
        return None

    def resolve(self, caller: Caller, name: str, kind: ModelKind = "generation") -> ServedModel:
        """Limits, prices, leases and records know only the name of the model that this returns.

        A successor gets no embeddings, since its vectors would be mixed with those that the caller has
        stored.
        """
        if (model := self.find(name)) is None:
            raise self.unknown_model(caller, name)
        if kind == "embedding" and model.name != self.live.aliases.get(name, name):
            raise self.unknown_model(caller, name, model.name if caller.may_use(model.name) else None)
        return model

    def unknown_model(self, caller: Caller, name: str, successor: str | None = None) -> ApiError:
        known = self.live.by_name.get(self.live.aliases.get(name, name))
        if known and (date := known.definition.retires_at) and caller.may_use(known.name):
            advice = (
                successor
                and f"Its successor, {successor!r}, has other vectors: embed your texts again with it."
            )
            message = (
                f"The model {name!r} was retired on {date:%Y-%m-%d}. {advice or self._available_to(caller)}"
            )
        else:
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
            name: model.offer.part_of(price)
            for name, model in self.served.items()
            if caller.may_use(name) and (price := self.catalog.prices.in_force(name, caller.tenant, now))
        }

    def price_at(self, now: datetime, caller: Caller, model: ServedModel, tier: Tier) -> Price:
        """The price that a request is admitted at. Raises `ApiError` if the model or the tier is off sale."""
        if (price := self.catalog.prices.in_force(model.name, caller.tenant, now)) is None:
            currency = caller.tenant.currency
            message = f"The model {model.name!r} has no price in {currency}; ask the operator to set one."
            raise ApiError(403, "model_not_priced", message, param="model")
        if tier != "default" and model.offer.part_of(price).tier_multipliers.of(tier) is None:
            message = f"The {tier} tier is not on sale for the model {model.name!r}."
            raise ApiError(400, "tier_not_offered", message, param="service_tier")
        return price

    def memory_for(self, caller: Caller, caching: CacheOptions) -> Memory:
        """What this worker remembers of the prompts that were sent with the same salt."""
        salt = self.catalog.cache_salt(tenant := caller.tenant, caching.salt, caching.key)
        return self.memory.under(tenant.id, tenant.cache_epoch, salt)

    async def count_tokens(
        self, caller: Caller, name: str, prompt: Conversation, caching: CacheOptions, omissions: Omissions
    ) -> int:
        """The prompt tokens that a request would be billed for. This is free, and leaves no record."""
        self.check_allowed(caller, (model := self.resolve(caller, name)).name)
        check_kind(model.name, model.kind, "generation")
        if not model.members:
            raise model.unavailable()
        backend = min(able_to_show(prompt, model.members), key=lambda one: one.policy.priority).backend
        omissions.fields_to_pass(backend.passed_fields)
        shown = await as_shown(prompt, backend, omissions)
        return await backend.count_tokens(shown, self.memory_for(caller, caching))

    def _available_to(self, caller: Caller) -> str:
        return f"Available models: {', '.join(self.prices_for(caller)) or 'none'}."
