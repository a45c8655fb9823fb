"""One prompt's way through the leases: wait for other writers, reserve what it writes, and grant that."""

import asyncio
from dataclasses import replace

import structlog

from saltgate.billing.caching.classes import tokens_of
from saltgate.billing.caching.schemas import Grant
from saltgate.billing.prices.tokens import Tokens
from saltgate.engine.messages import Retention
from saltgate.gateway.backends.interface import BackendUsage
from saltgate.gateway.leases.charge import BilledPrompt, CacheCharge
from saltgate.gateway.leases.prompt import LeasedPrompt
from saltgate.gateway.leases.store import LeaseStore
from saltgate.gateway.telemetry import metrics

_log = structlog.get_logger()


class LeaseClaim:
    """Keeps others from writing a prompt's prefix until it is computed, so that they read it instead."""

    _charge: CacheCharge  # once it is acquired

    def __init__(self, prompt: LeasedPrompt, store: LeaseStore, *, keeps_history: bool) -> None:
        self.prompt = prompt
        self._store = store
        self._keeps_history = keeps_history
        self._hold_id = ""
        self._written_to = 0
        self._has_started = self._is_computed = False
        # It is asked now, so that it shares an exchange with the request's admission, which comes next.
        self._first_found = asyncio.create_task(store.find_if_open(prompt.prefix))

    @property
    def dearest(self) -> Tokens:
        return self.prompt.dearest

    async def expected_reads(self, reused: int) -> int:
        """The tokens that would be billed as reads now, if the engine reused so many."""
        return self.prompt.tokens_with(await self._store.find(self.prompt.prefix), reused).cache_read

    async def acquire(self, hold_id: str) -> Retention:
        """Waits for whoever is writing the same prefix. Returns the blocks that the engine is to keep.

        It is called again if the engine had no room for those, and then declines the last write.
        """
        found = None if self._hold_id else await self._first_found
        if self._hold_id:
            assert self._written_to, "a read is never declined"
            self.release()
            self.prompt = replace(self.prompt, refused_at=self._written_to)
        self._hold_id, prompt = hold_id, self.prompt
        plan, coverage = await self._store.reserve(hold_id, prompt.prefix, prompt.plan, found)
        self._written_to = plan.stop
        self._charge = CacheCharge(prompt.with_branch(coverage), plan, coverage, self._store.now())
        return self._charge.retention

    def prompt_started(self, reused: int | None) -> Tokens:
        """Renews the leases that it reads. Returns its tokens by class, which are now fixed."""
        self._has_started, prompt, reused = True, self.prompt, reused or 0
        self._grant(self._charge.renewal)
        if (lost := self._charge.lost_tokens(reused)) and not self._store.was_purged(prompt.prefix):
            metrics.count(metrics.lost_tokens, prompt.prefix.model, by=lost)
            _log.warning("leased tokens were lost", id=prompt.terms.request_id, tokens=lost)
        return tokens_of(self._charge.classify(reused=reused, done=prompt.length))

    def prompt_computed(self) -> None:
        """Grants the leases that it writes, the first time that it is called."""
        if not self._is_computed:
            self._is_computed = True
            self._grant(self._charge.buy(self._store.now()))
            self.release()

    def release(self) -> None:
        self._store.release(self._hold_id, self.prompt.prefix)

    def bill(self, usage: BackendUsage) -> BilledPrompt:
        if not self._has_started:
            return BilledPrompt.as_reported(usage)
        return self._charge.bill(usage, keeps_history=self._keeps_history)

    def _grant(self, grant: Grant | None) -> None:
        if grant:
            self._store.grant(self.prompt.terms.request_id, grant)
