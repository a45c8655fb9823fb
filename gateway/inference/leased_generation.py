"""A job's way through the leases: wait for other writers, reserve, generate, and grant."""

import asyncio
from dataclasses import replace

import structlog

from billing.caching.classes import tokens_of
from billing.caching.quotas import Plan
from billing.caching.schemas import Coverage, Grant
from billing.tokens import Tokens
from engine.messages import Allowance
from gateway.backends.interface import Backend, Generation, Job, Listener, Work
from gateway.backends.output import Output
from gateway.errors import ApiError, model_failed
from gateway.inference.booking import Booking
from gateway.inference.leasing import LeasedPrompt
from gateway.telemetry import metrics

_log = structlog.get_logger()


class LeasedGeneration:
    """Stands between a run and its backend, which knows only what it reused, and reports classes instead."""

    _booking: Booking  # from when the backend has the job

    def __init__(self, prompt: LeasedPrompt, backend: Backend, job: Job, listener: Listener) -> None:
        self._prompt = prompt
        self._leases = prompt.leasing.leases
        self._backend = backend
        self._job = job
        self._listener = listener
        self._has_started = self._is_prefilled = self._is_aborted = False
        self._generation: Generation | None = None
        self._reserving = asyncio.create_task(
            self._leases.reserve(job.id, prompt.prefix, lambda found: prompt.beside(found).plan(found))
        )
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

    def started(self, prompt: Tokens | None) -> None:
        assert prompt is not None
        self._has_started, length = True, self._prompt.length
        self._grant(self._booking.renewal)
        lost = self._booking.lost_tokens(reused := prompt.cache_read)
        if lost and not self._prompt.leasing.was_purged(self._prompt.prefix):
            metrics.count(metrics.lost_tokens, self._prompt.prefix.model, by=lost)
            _log.warning("leased tokens were lost", id=self._prompt.admission.request_id, tokens=lost)
        self._listener.started(tokens_of(self._booking.classify(reused=reused, done=length)))

    def produced(self, output: Output, tokens_so_far: int) -> None:
        if not self._is_prefilled:
            self._is_prefilled = True
            self._grant(self._booking.buy())
            self._leases.release(self._job.id)
        self._listener.produced(output, tokens_so_far)

    def ended(self, ending: Work | ApiError) -> None:
        self._leases.release(self._job.id)
        self._generation = None
        if isinstance(ending, Work) and self._has_started:
            ending = self._booking.settled(ending)
        self._listener.ended(ending)

    def _go_on(self, reserving: asyncio.Task[tuple[Plan, Coverage]]) -> None:
        if self._is_aborted or reserving.cancelled():
            self.ended(Work(Tokens(), aborted=True))
        elif isinstance(error := reserving.exception(), ApiError):
            self.ended(error)
        elif error:
            _log.error("looking up leases failed", exc_info=error)
            self.ended(model_failed("The cache could not be looked up."))
        else:
            plan, coverage = reserving.result()
            self._booking = Booking(self._prompt.beside(coverage), plan, coverage)
            self._generation = self._backend.generate(
                replace(self._job, retention=self._booking.retention), self
            )

    def _grant(self, grant: Grant | None) -> None:
        if grant:
            self._leases.grant(self._prompt.admission.request_id, grant)
