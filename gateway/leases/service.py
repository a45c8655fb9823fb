"""Sells leases on the models whose backends can keep blocks, and passes purges on to those."""

import asyncio
from collections.abc import Mapping

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.caching.breakpoints import seconds_on_sale
from saltgate.billing.caching.quotas import CacheCapacity
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.admission.terms import RequestTerms
from saltgate.gateway.backends.interface import Backend, Rendered
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.errors import unsupported
from saltgate.gateway.fairness import requester
from saltgate.gateway.leases.claim import LeaseClaim
from saltgate.gateway.leases.prompt import LeasedPrompt, room_for
from saltgate.gateway.leases.store import LeaseStore
from saltgate.gateway.prompts import CacheOptions, Prompt
from saltgate.gateway.telemetry import metrics

_FOLLOW_SECONDS = 0.2


class Leasing:
    def __init__(
        self, store: LeaseStore, backends: Mapping[str, Backend], catalog: Catalog, config: GatewayConfig
    ) -> None:
        self.store = store
        self.retentions = {name: one.retention for name, one in backends.items() if one.retention}
        self._catalog = catalog
        self._keeps_history = config.cache_history_days > 0
        self._default_share = config.cache_share
        self._purged: dict[str, int] = {}
        for model in self.retentions:
            metrics.count(metrics.lost_tokens, model, by=0)  # or its first rise would not show

    def room_for(self, tenant: Tenant, model: str) -> CacheCapacity:
        return room_for(tenant, self.retentions[model], self._default_share)

    async def claims(
        self,
        terms: RequestTerms,
        options: CacheOptions,
        prompts: list[Prompt],
        rendered: list[Rendered],
        salt: bytes,
    ) -> list[LeaseClaim]:
        """A claim for each prompt, not yet acquired, or none if the model sells no leases."""
        if (retention := self.retentions.get(terms.price.model)) is None:
            if param := options.prewarm:
                raise unsupported(param, f"'{param}' (this model sells no cache leases)")
            return []
        if options.default_ttl:
            seconds_on_sale(*options.default_ttl, terms.price)
        leased = await requester.current().in_thread(
            lambda: [
                LeasedPrompt.of(terms, options, *pair, salt, retention, self._default_share)
                for pair in zip(prompts, rendered, strict=True)
            ]
        )
        return [LeaseClaim(prompt, self.store, keeps_history=self._keeps_history) for prompt in leased]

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
