"""The path of every request that generates: render, admit, execute, settle. It is all in `Pipeline._run`."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

import structlog
from msgspec.structs import replace

from saltgate.billing.accounts.schemas import Caller
from saltgate.gateway.backends.control import AbortedError
from saltgate.gateway.backends.interface import (
    Backend,
    BackendUsage,
    Job,
    JobEvent,
    JobOutput,
    JobStarted,
)
from saltgate.gateway.errors import ApiError, internal_error, invalid, model_failed
from saltgate.gateway.inference.admit import Admission, Permit
from saltgate.gateway.inference.grammars import GrammarTrials
from saltgate.gateway.inference.idempotency import Idempotency, IdempotencyClaim
from saltgate.gateway.inference.models import ModelRegistry
from saltgate.gateway.inference.pacing import Pacer
from saltgate.gateway.inference.render import render
from saltgate.gateway.inference.reply import Reply
from saltgate.gateway.inference.request import InferenceRequest, Origin
from saltgate.gateway.inference.settle import Settlement
from saltgate.gateway.prompts import Conversation
from saltgate.gateway.telemetry.observation import Observation, Observer, Operation

T = TypeVar("T")

_log = structlog.get_logger()


@dataclass(frozen=True)
class Pipeline:
    models: ModelRegistry
    idempotency: Idempotency
    admission: Admission
    settlement: Settlement
    observer: Observer
    grammar_trials: GrammarTrials = field(default_factory=GrammarTrials)
    _running: dict[asyncio.Task[None], Reply] = field(default_factory=dict)

    @property
    def running_count(self) -> int:
        return len(self._running)

    async def start(self, origin: Origin, asked: InferenceRequest) -> Reply:
        """Returns the reply once the request is admitted. A refusal raises, and leaves no record.

        An admitted request goes on in a task of its own, so it is settled whatever becomes of the client.
        """
        model = self.models.served_name(origin.caller, asked.model)
        operation: Operation = "chat" if isinstance(asked.prompts[0], Conversation) else "text_completion"
        observation = Observation(self.observer, operation, model, origin.trace_headers)
        observation.describe(origin.caller, asked.sampling)
        try:
            self.models.check_allowed(origin.caller, model)
            asked = _as_a_batch_line(asked) if origin.is_batch else asked
            # Under the name that was sent, so that a retry gets its reply even after that alias has moved.
            claim = await self.idempotency.claim(origin, asked)
            if isinstance(claim, Reply):
                observation.end_unrecorded(None)
                claim.context = self.models.backends[model].max_model_len
                return claim
            run = self._run(origin.caller, replace(asked, model=model), claim, observation)
            reply = await anext(run)
        except Exception as error:
            observation.end_unrecorded(error.code if isinstance(error, ApiError) else type(error).__name__)
            raise
        task = asyncio.create_task(_run_to_its_end(run, reply))
        self._running[task] = reply
        task.add_done_callback(self._running.pop)
        return reply

    async def _run(
        self,
        caller: Caller,
        request: InferenceRequest,
        claim: IdempotencyClaim | None,
        observation: Observation,
    ) -> AsyncIterator[Reply]:
        """The whole path. It yields once, to hand the dialect the reply that it then fills."""
        backend = self.models.backends[request.model]
        async with claim or nullcontext():
            # Render
            request, prompts = await render(request, backend)
            passed_fields = request.omissions.fields_to_pass(backend.passed_fields)
            if grammar := await self.grammar_trials.choose(prompts[0].grammars):
                request.omissions.add_all(grammar.ignored)

            # Admit
            async with self.admission.admit(caller, request, prompts, claim) as permit:
                jobs = permit.jobs(grammar, passed_fields, observation.headers_to_pass_on())
                reply = permit.new_reply(keeps_outputs=self.settlement.needs_outputs(permit, claim))
                reply.context = backend.max_model_len
                observation.begin("queue")
                yield reply

                # Execute
                with Pacer(permit.funding, reply) as pacer:
                    async for job, event in _merged([_execute(backend, job, permit) for job in jobs]):
                        permit.account_for(job, event)
                        if isinstance(event, JobOutput):
                            if event.tokens_so_far:
                                observation.begin("decode")
                            reply.put(event.output)
                            pacer.note(event)
                        elif isinstance(event, JobStarted):
                            observation.begin("prefill")
                            # Not sooner, or a prompt that is refused would make the others' replies free.
                            if permit.have_all_started:
                                reply.start(permit.prompt_tokens)

                # Settle
                observation.begin("settle")
                timings = observation.timings(pacer.longest)
                record, error = await self.settlement.settle(permit, reply, claim, timings)

        # The client sees the end only now, so that its next request finds all that this one held free.
        observation.end(record, error.code if error else None, reply.finish_reasons)
        reply.end(error or record)

    async def cancel_and_settle(self) -> None:
        for reply in self._running.values():
            reply.cancel()
        if self._running:
            await asyncio.wait(self._running)


async def _execute(
    backend: Backend, job: Job, permit: Permit
) -> AsyncIterator[tuple[Job, JobEvent | ApiError]]:
    """One prompt's events. The last is always its usage or its failure, so that the request is settled."""
    try:
        async for event in backend.execute(await permit.with_leases(job)):
            yield job, event
    except AbortedError:
        yield job, BackendUsage(aborted=True)
    except ApiError as error:
        yield job, error
    except Exception as error:  # noqa: BLE001
        _log.error("executing a request failed", id=job.request_id, exc_info=error)
        yield job, model_failed("The request could not be carried out.")


def _merged(streams: Sequence[AsyncIterator[T]]) -> AsyncIterator[T]:
    """The items of all `streams` as they come. A lone one, as nearly all requests have, needs no task."""

    async def interleave() -> AsyncIterator[T]:
        items: asyncio.Queue[T | None] = asyncio.Queue()

        async def forward(stream: AsyncIterator[T]) -> None:
            async for item in stream:
                items.put_nowait(item)

        forwarding = asyncio.gather(*map(forward, streams))
        forwarding.add_done_callback(lambda _: items.put_nowait(None))
        while item := await items.get():
            yield item

    return streams[0] if len(streams) == 1 else interleave()


async def _run_to_its_end(run: AsyncIterator[Reply], reply: Reply) -> None:
    try:
        await anext(run, None)
    except Exception as error:  # noqa: BLE001  (or the client would wait for ever)
        _log.error("request failed", id=reply.id, exc_info=error)
        reply.end(internal_error())


def _as_a_batch_line(request: InferenceRequest) -> InferenceRequest:
    """A line gets no implicit breakpoint, since a write would cost more than the input that it replaces."""
    if request.tier not in ("auto", "default"):
        raise invalid("service_tier", "A batch has a tier of its own; leave 'service_tier' out.")
    return replace(request, tier="batch", caching=replace(request.caching, implicit=False))
