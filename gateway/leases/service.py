"""Sells leases on the models whose backends can keep blocks, and passes purges on to those."""

import asyncio

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.caching.breakpoints import seconds_on_sale
from saltgate.billing.caching.quotas import CacheCapacity
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.admission.terms import RequestTerms
from saltgate.gateway.backends.interface import CacheRetention
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.errors import unsupported
from saltgate.gateway.fairness import requester
from saltgate.gateway.leases.claim import LeaseClaim
from saltgate.gateway.leases.prompt import LeasedPrompt, is_quick_to_hash, room_for
from saltgate.gateway.leases.read_only import ReadOnlyClaim
from saltgate.gateway.leases.store import LeaseStore
from saltgate.gateway.models.live import LiveModels
from saltgate.gateway.models.target import Target
from saltgate.gateway.prompts import CacheOptions, Prompt
from saltgate.gateway.telemetry import metrics

_FOLLOW_SECONDS = 0.2


Claim = LeaseClaim | ReadOnlyClaim


class Leasing:
    def __init__(
        self, store: LeaseStore, models: LiveModels, catalog: Catalog, config: GatewayConfig
    ) -> None:
        self.store = store
        self.retentions: dict[str, CacheRetention] = {}
        self._models = models
        self._catalog = catalog
        self._keeps_history = config.cache_history_days > 0
        self._default_share = config.cache_share
        self._purged: dict[str, int] = {}
        models.watchers.append(self._follow_models)

    def room_for(self, tenant: Tenant, retention: CacheRetention) -> CacheCapacity:
        return room_for(tenant, retention, self._default_share)

    async def claims(
        self, terms: RequestTerms, options: CacheOptions, prompts: list[Prompt], target: Target, salt: bytes
    ) -> list[Claim]:
        """A claim for each prompt, not yet acquired, or none if the model sells no leases."""
        retention, is_at_the_engine = target.model.retention, target.member is target.model.engine
        if (param := options.prewarm) and not (retention and is_at_the_engine):
            raise unsupported(param, f"'{param}' (this model sells no cache leases)")
        if not (retention and (rendered := target.for_the_engine)):
            return []
        if options.default_ttl:
            seconds_on_sale(*options.default_ttl, terms.price)
        retires_at = target.model.definition.retires_at

        def hashed() -> list[LeasedPrompt]:
            memory, share = target.memory, self._default_share
            return [
                LeasedPrompt.of(terms, options, prompt, one, salt, memory, retention, share, retires_at)
                for prompt, one in zip(prompts, rendered, strict=True)
            ]

        asker = requester.current()
        is_inline = asker.may_use_the_loop and len(prompts) == 1 and is_quick_to_hash(prompts[0], rendered[0])
        leased = asker.on_the_loop(hashed) if is_inline else await asker.in_thread(hashed)
        if is_at_the_engine:
            return [LeaseClaim(prompt, self.store, keeps_history=self._keeps_history) for prompt in leased]
        is_marked = bool(options.first_lease_param(prompts))
        return [
            ReadOnlyClaim(prompt, self.store, sent.tokens, is_marked=is_marked)
            for prompt, sent in zip(leased, target.prompts, strict=True)
        ]

    async def pass_on_purges(self) -> None:
        if not (epochs := dict(self._catalog.cache_epochs.items() - self._purged.items())):
            return
        for retention in self.retentions.values():
            retention.purge(epochs)
        if await self.store.purge(epochs):
            self._purged |= epochs

    async def follow_purges(self) -> None:
        while True:
            await self.pass_on_purges()
            await asyncio.sleep(_FOLLOW_SECONDS)

    def _follow_models(self) -> None:
        now = {name: one.retention for name, one in self._models.by_name.items() if one.retention}
        for name, retention in now.items():
            if retention is not self.retentions.get(name):
                metrics.count(metrics.lost_tokens, name, by=0)  # or its first rise would not show
                retention.purge(dict(self._catalog.cache_epochs))  # its folder may be from before them
        self.retentions = now
