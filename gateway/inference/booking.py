"""What follows for a prompt once its leases are looked up and its writes reserved."""

from itertools import takewhile

from msgspec.structs import replace

from billing.caching import misses
from billing.caching.classes import Part, classify, joined, reads_of, tokens_of, writes_of
from billing.caching.quotas import Plan
from billing.caching.schemas import CachePosting, CacheReport, CacheUse, Coverage, Grant, Span
from billing.caching.snapshots import purchases_of, renewals_of
from billing.clock import milliseconds
from billing.ids import new_id
from billing.tokens import Tokens
from engine.messages import Keep, Retention
from gateway.backends.interface import Work
from gateway.inference.leasing import LeasedPrompt


class Booking:
    """`renewal` is granted when the engine starts the prompt, and what `buy` returns once it is computed."""

    def __init__(self, prompt: LeasedPrompt, plan: Plan, coverage: Coverage) -> None:
        self._prompt = prompt
        self._plan = plan
        self._coverage = coverage
        now = prompt.leasing.clock()
        self._use_id = new_id("use", now)  # not from admission, so that a read sorts after its write
        self._stretches = prompt.stretches(coverage, plan.accepted)
        self._parts = self.classify(reused=0, done=prompt.length)
        on_sale = prompt.admission.price.per_million.ttls()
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
        return Retention(prefix.tenant_id, prefix.epoch, keeps(self._renewed), keeps(self._bought))

    def buy(self) -> Grant | None:
        """A write's TTL counts from now, so that neither the queue nor the prefill uses it up."""
        if self._writes:
            self._writes, self._bought = self._written_at(milliseconds(self._prompt.leasing.clock()))
            messages = max(self._coverage.known_messages, self._plan.accepted[-1].messages)
            self._purchase = self._grant(joined(self._renewed + self._bought), messages)
        return self._purchase

    def classify(self, *, reused: int, done: int) -> list[Part]:
        """A prompt that was left before its end writes nothing."""
        breakpoints = self._plan.accepted if done == self._prompt.length else []
        return classify(done, breakpoints, self._stretches, self._prompt.at_ms, reused)

    def lost_tokens(self, reused: int) -> int:
        """Those that are read under a lease, and that the engine should have reused but did not."""
        unbroken = sum(part.size for part in takewhile(lambda one: one.is_leased, self._parts))
        return max(0, min(unbroken, self._prompt.reusable) - reused)

    def settled(self, work: Work) -> Work:
        """From what the engine reused and computed to what is billed."""
        reused, done = work.tokens.cache_read, work.tokens.prompt
        tokens = tokens_of(parts := self.classify(reused=reused, done=done))
        grant, is_whole = self._purchase or self.renewal, done == self._prompt.length
        use = self._use(tokens) if is_whole else None
        stops = [stretch.stop for stretch in self._coverage.stretches]
        return Work(
            replace(tokens, output=work.tokens.output),
            work.aborted,
            speculation=work.speculation,
            cache_report=self._report(parts, tokens, reused) if is_whole else None,
            cache_posting=CachePosting(grant, stops, use) if grant or use else None,
        )

    def _written_at(self, at_ms: int) -> tuple[list[Span], list[Span]]:
        """The tokens that are billed as writes, and the leases that they buy."""
        writes = writes_of(self._parts, at_ms)
        return writes, purchases_of(self._parts, at_ms) if self._prompt.prefix.snapshot_tokens else writes

    def _grant(self, spans: list[Span], messages: int) -> Grant | None:
        return Grant(self._prompt.prefix.up_to(spans[-1].stop, messages), spans) if spans else None

    def _report(self, parts: list[Part], tokens: Tokens, reused: int) -> CacheReport:
        prompt, coverage = self._prompt, self._coverage
        matched = sum(one.size for one in parts if one.stop <= reused or one.found.covers(0, prompt.at_ms))
        miss = misses.declined(prompt.prefix, prompt.breakpoints, self._plan, coverage, prompt.room)
        miss = miss or misses.missed(prompt.prefix, prompt.breakpoints, parts, coverage, prompt.at_ms)
        return CacheReport(reused, matched, tokens.cache_write, miss)

    def _use(self, tokens: Tokens) -> CacheUse | None:
        prompt, admission = self._prompt, self._prompt.admission
        could_be_leased = self._reads or prompt.length >= prompt.breakpoints.least_tokens
        if not (prompt.leasing.keeps_history and could_be_leased):
            return None
        return CacheUse(
            id=self._use_id,
            tenant_id=admission.caller.tenant.id,
            key_id=admission.caller.key.id,
            price_id=admission.price.id,
            at_ms=prompt.at_ms,
            block_size=prompt.prefix.block_size,
            trail=prompt.prefix.trail,
            marked=max((one.offset for one in prompt.breakpoints.valid), default=0),
            tokens=tokens,
            reads=self._reads,
            writes=self._writes,
            tier=admission.tier,
            snapshots=prompt.snapshot_offsets,
        )


def _keeps(spans: list[Span]) -> list[Keep]:
    return [Keep(span.start, span.stop, span.expires_ms) for span in spans]


def _snapshot_keeps(snapshots: list[Span]) -> list[Keep]:
    """Each block is named once, for as long as any snapshot past it."""
    keeps, start = [], 0
    for index, snapshot in enumerate(snapshots):
        until_ms = max(one.expires_ms for one in snapshots[index:])
        keeps += [
            Keep(start, snapshot.stop, until_ms),
            Keep(snapshot.stop, snapshot.stop, snapshot.expires_ms),
        ]
        start = snapshot.stop
    return keeps
