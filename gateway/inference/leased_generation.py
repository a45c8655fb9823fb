"""A job's way through the leases: wait for other writers, reserve, generate, grant, and count."""

import asyncio
from dataclasses import replace

import structlog

from billing.caching import classes, misses
from billing.caching.classes import Part
from billing.caching.quotas import Plan
from billing.caching.schemas import CachePosting, CacheReport, CacheUse, Coverage, Grant, Span
from billing.ids import new_id
from billing.tokens import Tokens
from engine.messages import Allowance, Delta, Keep, Retention
from gateway.backends.interface import Backend, Generation, Job, Listener, Work
from gateway.errors import ApiError, model_failed
from gateway.inference.leasing import LeasedPrompt
from gateway.telemetry import metrics

_log = structlog.get_logger()


class LeasedGeneration:
    """Stands between a run and its backend, which knows only what it reused, and reports classes instead."""

    def __init__(self, prompt: LeasedPrompt, backend: Backend, job: Job, listener: Listener) -> None:
        self._prompt = prompt
        self._leases = prompt.leasing.leases
        self._backend = backend
        self._job = job
        self._listener = listener
        self._plan, self._coverage = Plan([]), Coverage()
        self._reads: list[Span] = []
        self._writes: list[Span] = []
        self._use_id = ""
        self._reused = 0
        self._has_started = self._is_prefilled = self._is_aborted = False
        self._generation: Generation | None = None
        self._reserving = asyncio.create_task(self._leases.reserve(job.id, prompt.prefix, prompt.plan))
        self._reserving.add_done_callback(self._go_on)

    def allow(self, allowance: Allowance) -> None:
        self._job = replace(self._job, allowance=allowance)
        if self._generation:
            self._generation.allow(allowance)

    def abort(self) -> None:
        self._is_aborted = True
        self._reserving.cancel()
        if self._generation:
            self._generation.abort()

    def started(self, uncached_tokens: int | None) -> None:
        prompt = self._prompt
        self._has_started, self._reused = True, prompt.length - (uncached_tokens or prompt.length)
        self._grant(self._reads)
        parts = self._classify(prompt.length)
        self._count_lost(parts)
        self._listener.started(classes.tokens_of(parts).rate_limited)

    def produced(self, delta: Delta, tokens_so_far: int) -> None:
        if not self._is_prefilled:
            self._is_prefilled = True
            self._grant(self._writes)
            self._leases.release(self._job.id)
        self._listener.produced(delta, tokens_so_far)

    def ended(self, ending: Work | ApiError) -> None:
        self._leases.release(self._job.id)
        self._generation = None
        self._listener.ended(
            self._reclassified(ending) if isinstance(ending, Work) and self._has_started else ending
        )

    def _go_on(self, reserving: asyncio.Task[tuple[Plan, Coverage]]) -> None:
        if self._is_aborted or reserving.cancelled():
            self.ended(Work(Tokens(), aborted=True))
        elif isinstance(error := reserving.exception(), ApiError):
            self.ended(error)
        elif error:
            _log.error("looking up leases failed", exc_info=error)
            self.ended(model_failed("The cache could not be looked up."))
        else:
            self._plan, self._coverage = reserving.result()
            self._generate()

    def _generate(self) -> None:
        prompt = self._prompt
        parts = classes.classify(prompt.length, self._plan.accepted, self._coverage.stretches, prompt.at_ms)
        self._reads = classes.reads_of(parts, prompt.at_ms, prompt.admission.price.per_million.ttls())
        self._writes = classes.writes_of(parts, prompt.at_ms)
        self._use_id = new_id("use", prompt.leasing.clock())  # so that a read sorts after its write
        renewed, new = (
            [Keep(one.start, one.stop, one.expires_ms) for one in spans]
            for spans in (self._reads, self._writes)
        )
        retention = Retention(prompt.prefix.tenant_id, prompt.prefix.epoch, renewed, new)
        self._generation = self._backend.generate(replace(self._job, retention=retention), self)

    def _classify(self, length: int) -> list[Part]:
        """A prompt that was left before its end writes nothing."""
        breakpoints = self._plan.accepted if length == self._prompt.length else []
        return classes.classify(
            length, breakpoints, self._coverage.stretches, self._prompt.at_ms, self._reused
        )

    def _count_lost(self, parts: list[Part]) -> None:
        size = self._prompt.prefix.block_size
        reusable = (self._prompt.length - 1) // size * size
        gaps = (
            min(one.stop, reusable) - one.start
            for one in parts
            if one.is_leased and one.start >= self._reused
        )
        if lost := sum(max(0, gap) for gap in gaps):
            metrics.count_lost_tokens(self._prompt.prefix.model, lost)
            _log.warning(
                "leased tokens were lost, and are computed again",
                id=self._prompt.admission.request_id,
                tokens=lost,
            )

    def _grant(self, spans: list[Span]) -> None:
        if grant := self._grant_of(spans):
            self._leases.grant(self._prompt.admission.request_id, grant)

    def _grant_of(self, spans: list[Span]) -> Grant | None:
        if not spans:
            return None
        messages = self._plan.accepted[-1].messages if self._is_prefilled and self._writes else 0
        return Grant(
            self._prompt.prefix.up_to(spans[-1].stop, max(messages, self._coverage.known_messages)), spans
        )

    def _reclassified(self, work: Work) -> Work:
        parts = self._classify(work.tokens.prompt)
        tokens = classes.tokens_of(parts)
        writes = self._writes if self._is_prefilled else []
        grant, use = self._grant_of(classes.joined(self._reads + writes)), self._use(tokens)
        stops = [stretch.stop for stretch in self._coverage.stretches]
        return Work(
            Tokens(tokens.uncached, tokens.cache_read, tokens.cache_write, work.tokens.output),
            work.aborted,
            cache_report=self._report(parts, tokens) if self._is_prefilled else None,
            cache_posting=CachePosting(grant, stops, use) if grant or use else None,
        )

    def _report(self, parts: list[Part], tokens: Tokens) -> CacheReport:
        prompt, coverage = self._prompt, self._coverage
        matched = sum(
            one.size for one in parts if one.stop <= self._reused or one.found.covers(0, prompt.at_ms)
        )
        miss = misses.declined(prompt.breakpoints, self._plan, coverage, prompt.room) or misses.missed(
            prompt.prefix, prompt.breakpoints, parts, coverage, prompt.at_ms
        )
        return CacheReport(self._reused, matched, tokens.cache_write, miss)

    def _use(self, tokens: Tokens) -> CacheUse | None:
        prompt, admission = self._prompt, self._prompt.admission
        could_be_leased = self._reads or prompt.length >= prompt.breakpoints.least_tokens
        if not (prompt.leasing.keeps_history and self._is_prefilled and could_be_leased):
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
        )
