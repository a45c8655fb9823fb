import asyncio
from dataclasses import dataclass

import structlog
from msgspec.structs import replace

from billing.clock import Clock
from billing.errors import StoreError
from billing.metering.recorder import UsageRecorder
from billing.metering.schemas import Posting, UsageRecord
from billing.tokens import Tokens
from engine.messages import Allowance
from gateway.admission.service import Admitter
from gateway.backends.interface import Backend, Generation, Job, Work
from gateway.backends.output import Output
from gateway.errors import ApiError, database_unavailable
from gateway.inference.funding import Funding
from gateway.inference.idempotency import IdempotencyKey
from gateway.inference.leased_generation import LeasedGeneration
from gateway.inference.leasing import LeasedPrompt
from gateway.inference.pacing import Pacer
from gateway.inference.reply import Reply, whole_choices
from gateway.inference.request import Settled
from gateway.inference.settlement import Admission, usage_record
from gateway.telemetry.observation import Observation

_log = structlog.get_logger()


@dataclass(frozen=True)
class Bookkeeping:
    admitter: Admitter
    recorder: UsageRecorder
    clock: Clock


class Run:
    """An admitted request, from generation to settlement.

    It settles in a task of its own, exactly once, whatever becomes of the client and of its handler.
    """

    def __init__(
        self,
        admission: Admission,
        funding: Funding,
        choice_count: int,
        key: IdempotencyKey | None,
        observation: Observation,
    ) -> None:
        self.reply = Reply(
            admission.request_id,
            admission.price.model,
            admission.admitted_at,
            choice_count,
            tier=admission.tier,
            rates=funding.ticket.rates,
            cancel=self.cancel,
            withdraw=self._withdraw,
        )
        self._admission = admission
        self._ticket = funding.ticket
        self._key = key
        self._observation = observation
        self._pacer = Pacer(funding, self.reply, self._allow)
        self._generations: list[Generation] = []
        self._prompts: list[Tokens | None] = []
        self._transcript: list[Output] = []  # only for a receipt
        self._finish_reasons: list[str] = []
        self._last_output: Output | None = None
        self._endings: list[Work | ApiError] = []
        self._is_withdrawn = False
        self._ended = asyncio.Event()

    def start(
        self, backend: Backend, jobs: list[Job], leased: list[LeasedPrompt], books: Bookkeeping
    ) -> asyncio.Task[None]:
        """Returns the task that settles."""
        self._observation.begin("queue")
        for index, job in enumerate(jobs):
            listener = _JobListener(self, index * job.sampling.n)
            self._generations.append(
                LeasedGeneration(leased[index], backend, job, listener)
                if leased
                else backend.generate(job, listener)
            )
        return asyncio.create_task(self._settle(books))

    def cancel(self) -> None:
        for generation in self._generations:
            generation.abort()

    def started(self, prompt: Tokens | None) -> None:
        self._observation.begin("prefill")
        self._prompts.append(prompt)
        # Nothing is shown before then, or a prompt that is refused would make the others' replies free.
        if len(self._prompts) < len(self._generations):
            return
        if None in self._prompts:
            self.reply.start(None)
        else:
            tokens = Tokens.total(count for one in self._prompts if one for count in one.counts())
            self.reply.start(tokens)
            self._ticket.count_prompt(tokens.rate_limited)

    def produced(self, output: Output, tokens_so_far: int) -> None:
        if tokens_so_far:
            self._observation.begin("decode")
        if self._key:
            self._transcript.append(output)
        if output.finish_reason:
            self._finish_reasons.append(output.finish_reason)
        if len(self._finish_reasons) < self.reply.choice_count:
            self.reply.put(output)
        else:
            self._last_output = output
        self._pacer.note(output, tokens_so_far)

    def ended(self, ending: Work | ApiError) -> None:
        if self._is_withdrawn and isinstance(ending, Work) and ending.aborted:
            ending = ApiError(503, "withdrawn", "The request was stopped, and costs nothing.")
        self._endings.append(ending)
        if len(self._endings) == len(self._generations):
            self._pacer.stop()
            self._generations = []  # they refer back to this run
            self._ended.set()
        elif isinstance(ending, ApiError):
            self.cancel()

    def _withdraw(self) -> None:
        self._is_withdrawn = True
        self.cancel()

    def _allow(self, allowance: Allowance) -> None:
        for generation in self._generations:
            generation.allow(allowance)

    async def _settle(self, books: Bookkeeping) -> None:
        outcome: Settled | ApiError = database_unavailable()
        try:
            await self._ended.wait()
            self._observation.begin("settle")
            timings = self._observation.timings(self._pacer.longest)
            record = usage_record(self._admission, self._endings, timings, books.clock())
            try:
                await self._record(record, books)
                outcome = self._outcome(record)
            except StoreError as error:
                _log.error("request not billed", id=record.id, cost=str(record.cost), cause=str(error))
                record = record.waived()
            code = outcome.code if isinstance(outcome, ApiError) else None
            self._observation.end(record, code, self._finish_reasons)
        finally:
            self.reply.put(outcome)

    async def _record(self, record: UsageRecord, books: Bookkeeping) -> None:
        receipt = None
        if self._key:
            choices = whole_choices(self._transcript, self.reply.choice_count) if self._last_output else None
            receipt = self._key.receipt(record, choices)
        cache = [one.cache_posting for one in self._endings if isinstance(one, Work) and one.cache_posting]
        keeps_claim = False
        try:
            is_posted = await books.recorder.record(Posting(record, receipt, cache))
            keeps_claim = receipt is not None and not is_posted  # until the spool is replayed
            await self._ticket.settle(record, is_posted=is_posted)
        except StoreError:
            self._ticket.release()
            raise
        finally:
            if self._key and not keeps_claim:
                await books.admitter.unclaim(record.id)

    def _outcome(self, record: UsageRecord) -> Settled | ApiError:
        for ending in self._endings:
            if isinstance(ending, ApiError):
                return ending
        if self._last_output is None:
            return ApiError(499, "cancelled", "The request was cancelled.")
        return Settled(self._last_output, record)


class _JobListener:
    """Numbers one prompt's choices on from those of the prompts before it."""

    def __init__(self, run: Run, first_choice: int) -> None:
        self.started, self.ended = run.started, run.ended
        self._run = run
        self._first_choice = first_choice

    def produced(self, output: Output, tokens_so_far: int) -> None:
        if self._first_choice:
            output = replace(output, choice=self._first_choice + output.choice)
        self._run.produced(output, tokens_so_far)
