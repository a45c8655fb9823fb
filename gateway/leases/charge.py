"""From what the engine reused and computed to what is billed, and to the leases that this buys."""

from datetime import datetime
from itertools import takewhile
from typing import NamedTuple, Self

from msgspec.structs import replace

from saltgate.billing.caching import misses
from saltgate.billing.caching.classes import TokenRange, classify, joined, reads_of, tokens_of, writes_of
from saltgate.billing.caching.quotas import WritePlan
from saltgate.billing.caching.schemas import CachePosting, CacheReport, CacheUse, Coverage, Grant, LeaseSpan
from saltgate.billing.caching.snapshots import purchases_of, renewals_of
from saltgate.billing.core.clock import milliseconds
from saltgate.billing.core.ids import new_id
from saltgate.billing.prices.tokens import Tokens
from saltgate.engine.messages import RetainedRange, Retention
from saltgate.gateway.backends.interface import BackendUsage
from saltgate.gateway.leases.prompt import LeasedPrompt


class BilledPrompt(NamedTuple):
    """What a prompt and its choices are billed as, why, and the leases to be stored with the record."""

    tokens: Tokens
    report: CacheReport | None = None
    posting: CachePosting | None = None

    @classmethod
    def as_reported(cls, usage: BackendUsage) -> Self:
        """Where no lease applies, whatever the backend reused is a read."""
        return cls(Tokens(usage.computed_tokens, usage.reused_tokens, output=usage.output_tokens))


class CacheCharge:
    """What a prompt reads and writes, once its leases are looked up and its writes reserved.

    `renewal` is granted when the engine starts the prompt, and what `buy` returns once it is computed.
    """

    def __init__(self, prompt: LeasedPrompt, plan: WritePlan, coverage: Coverage, now: datetime) -> None:
        self._prompt = prompt
        self._plan = plan
        self._coverage = coverage
        self._use_id = new_id("use", now)  # not from admission, so that a read sorts after its write
        self._segments = prompt.segments(coverage, plan.accepted)
        self._parts = self.classify(reused=0, done=prompt.length)
        on_sale = prompt.terms.price.per_million.ttls()
        self._renewed = self._reads = reads_of(self._parts, prompt.at_ms, on_sale)
        if prompt.prefix.snapshot_tokens:
            offsets = {one.offset for one in plan.accepted}
            self._renewed = renewals_of(self._parts, coverage.snapshots, offsets, prompt.at_ms, on_sale)
        self._writes, self._bought = self._written_at(milliseconds(now))
        self._purchase: Grant | None = None
        self.renewal = self._grant(self._renewed, coverage.known_messages)

    @property
    def retention(self) -> Retention:
        prefix = self._prompt.prefix
        keeps = _snapshot_keeps if prefix.snapshot_tokens else _keeps
        share = self._prompt.room.share
        return Retention(prefix.tenant_id, prefix.epoch, keeps(self._renewed), keeps(self._bought), share)

    def buy(self, now: datetime) -> Grant | None:
        """The leases that it writes. Their TTLs count from `now`, so that no wait uses them up."""
        if self._writes:
            self._writes, self._bought = self._written_at(milliseconds(now))
            messages = max(self._coverage.known_messages, self._plan.accepted[-1].messages)
            self._purchase = self._grant(joined(self._renewed + self._bought), messages)
        return self._purchase

    def classify(self, *, reused: int, done: int) -> list[TokenRange]:
        """The classes of its first `done` tokens. A prompt that was left before its end writes nothing."""
        breakpoints = self._plan.accepted if done == self._prompt.length else []
        return classify(done, breakpoints, self._segments, self._prompt.at_ms, reused)

    def lost_tokens(self, reused: int) -> int:
        """The tokens that are read under a lease, and that the engine should have reused but did not."""
        if self._prompt.is_scored:
            return 0
        unbroken = sum(part.size for part in takewhile(lambda one: one.is_leased, self._parts))
        return max(0, min(unbroken, self._prompt.reusable) - reused)

    def bill(self, usage: BackendUsage, *, keeps_history: bool) -> BilledPrompt:
        reused, done = usage.reused_tokens, usage.reused_tokens + usage.computed_tokens
        tokens = tokens_of(parts := self.classify(reused=reused, done=done))
        grant, is_whole = self._purchase or self.renewal, done == self._prompt.length
        use = self._use(tokens) if is_whole and keeps_history else None
        stops = [segment.stop for segment in self._coverage.segments]
        return BilledPrompt(
            replace(tokens, output=usage.output_tokens),
            self._report(parts, tokens, reused) if is_whole else None,
            CachePosting(grant, stops, use) if grant or use else None,
        )

    def _written_at(self, at_ms: int) -> tuple[list[LeaseSpan], list[LeaseSpan]]:
        """The tokens that are billed as writes, and the leases that they buy."""
        writes = writes_of(self._parts, at_ms)
        return writes, purchases_of(self._parts, at_ms) if self._prompt.prefix.snapshot_tokens else writes

    def _grant(self, spans: list[LeaseSpan], messages: int) -> Grant | None:
        return Grant(self._prompt.prefix.up_to(spans[-1].stop, messages), spans) if spans else None

    def _report(self, parts: list[TokenRange], tokens: Tokens, reused: int) -> CacheReport:
        prompt, coverage = self._prompt, self._coverage
        matched = sum(one.size for one in parts if one.stop <= reused or one.found.covers(0, prompt.at_ms))
        miss = misses.declined(prompt.prefix, prompt.breakpoints, self._plan, coverage, prompt.room)
        miss = miss or misses.missed(prompt.prefix, prompt.breakpoints, parts, coverage, prompt.at_ms)
        return CacheReport(reused, matched, tokens.cache_write, miss)

    def _use(self, tokens: Tokens) -> CacheUse | None:
        """The prompt's entry in the cache's history, unless it is too short ever to be leased."""
        prompt, terms = self._prompt, self._prompt.terms
        if not self._reads and prompt.length < prompt.breakpoints.least_tokens:
            return None
        return CacheUse(
            id=self._use_id,
            tenant_id=terms.caller.tenant.id,
            key_id=terms.caller.key.id,
            price_id=terms.price.id,
            at_ms=prompt.at_ms,
            block_size=prompt.prefix.block_size,
            block_hashes=prompt.prefix.block_hashes,
            marked=max((one.offset for one in prompt.breakpoints.valid), default=0),
            tokens=tokens,
            reads=self._reads,
            writes=self._writes,
            tier=terms.tier,
            snapshots=prompt.snapshot_offsets,
        )


def _keeps(spans: list[LeaseSpan]) -> list[RetainedRange]:
    return [RetainedRange(span.start, span.stop, span.expires_ms) for span in spans]


def _snapshot_keeps(snapshots: list[LeaseSpan]) -> list[RetainedRange]:
    """Keeps each snapshot, and each block for as long as any snapshot past it."""
    keeps, start = [], 0
    for index, snapshot in enumerate(snapshots):
        until_ms = max(one.expires_ms for one in snapshots[index:])
        keeps += [
            RetainedRange(start, snapshot.stop, until_ms),
            RetainedRange(snapshot.stop, snapshot.stop, snapshot.expires_ms),
        ]
        start = snapshot.stop
    return keeps
