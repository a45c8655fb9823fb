"""One attempt: a request's jobs at one member, and their events to the permit and the reply."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import TypeVar

import structlog

from saltgate.billing.metering.schemas import Attempt
from saltgate.engine.errors import NoRoomError
from saltgate.gateway.backends.control import AbortedError
from saltgate.gateway.backends.interface import (
    BackendUsage,
    Job,
    JobEvent,
    JobOutput,
    JobStarted,
    MemberError,
)
from saltgate.gateway.errors import ApiError, model_failed
from saltgate.gateway.inference.pacing import Pacer
from saltgate.gateway.inference.permit import Permit
from saltgate.gateway.inference.reply import Reply
from saltgate.gateway.inference.route import Route
from saltgate.gateway.models.member import RunningAttempt
from saltgate.gateway.telemetry.observation import Observation

T = TypeVar("T")

_log = structlog.get_logger()


async def execute(permit: Permit, reply: Reply, route: Route, observation: Observation) -> int:
    """Returns the tokens of the longest choice. A failure is left in `permit.error`."""
    member, began_ms = permit.target.member, observation.elapsed_ms
    reply.context = member.backend.max_model_len
    attempt = RunningAttempt(
        permit.terms.caller.tenant.id,
        sum(one.likely_tokens for one in permit.target.prompts),
        can_move=lambda: reply.can_restart and not reply.is_complete and route.has_a_well_member_left,
        fail=permit.fail,
    )
    jobs = permit.jobs(observation.headers_to_pass_on())
    member.begin(attempt)
    try:
        with Pacer(permit.funding, reply) as pacer:
            async for job, event in _merged([_events_of(job, permit) for job in jobs]):
                permit.account_for(job, event)
                if isinstance(event, JobOutput):
                    if event.tokens_so_far:
                        observation.begin("decode")
                    member.note_output(attempt)
                    if not permit.error:
                        reply.put(event.output)
                    member.output_tokens += pacer.note(event)
                elif isinstance(event, JobStarted):
                    observation.begin_prefill(event.computed_seconds)
                # Not before all have started, or a refused prompt would make the others' replies free.
                # And while another member could take over, the client is shown nothing.
                is_committed = attempt.has_output or not route.has_alternatives
                if not reply.has_started and permit.have_all_started and is_committed and not permit.error:
                    reply.start(permit.prompt_tokens)
    finally:
        member.end(attempt, permit.error)
    permit.attempts.append(_traced(permit, began_ms, observation.elapsed_ms))
    return pacer.longest


def _traced(permit: Permit, began_ms: float, ended_ms: float) -> Attempt:
    error, upstream_id = permit.error, permit.upstream_id
    cause = str(error) if error else None
    if isinstance(error, MemberError):
        cause, upstream_id = error.cause, upstream_id or error.upstream_id
    model, member = permit.target.model.name, permit.target.member.name
    return Attempt(model, member, began_ms, ended_ms, upstream_id, error.code if error else None, cause)


async def _events_of(job: Job, permit: Permit) -> AsyncIterator[tuple[Job, JobEvent | ApiError]]:
    """One prompt's events. The last is always its usage or its failure, so that the request is settled."""
    try:
        while True:
            with suppress(NoRoomError):  # its leases are then acquired again, with a breakpoint fewer
                async for event in permit.target.member.backend.execute(await permit.with_leases(job)):
                    yield job, event
                return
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
