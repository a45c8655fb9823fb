"""One attempt: a request's jobs at one member, and their events to the permit and the reply."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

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
            runs = [_JobRun(job, permit, reply, route, observation, attempt, pacer).run() for job in jobs]
            await (runs[0] if len(runs) == 1 else asyncio.gather(*runs))  # a lone one needs no task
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


@dataclass(slots=True)
class _JobRun:
    """One prompt at the member."""

    job: Job
    permit: Permit
    reply: Reply
    route: Route
    observation: Observation
    attempt: RunningAttempt
    pacer: Pacer
    is_decoding: bool = False

    async def run(self) -> None:
        """Its last event is always its usage or its failure, so that the request is settled."""
        backend = self.permit.target.member.backend
        try:
            while True:
                with suppress(NoRoomError):  # its leases are then acquired again, with a breakpoint fewer
                    return await backend.execute(await self.permit.with_leases(self.job), self._take)
        except AbortedError:
            self._take(BackendUsage(aborted=True))
        except ApiError as error:
            self._take(error)
        except Exception as error:  # noqa: BLE001
            _log.error("executing a request failed", id=self.job.request_id, exc_info=error)
            self._take(model_failed("The request could not be carried out."))

    def _take(self, event: JobEvent | ApiError) -> None:
        if self.is_decoding and isinstance(event, JobOutput):  # only the first tokens change its state
            self._pass_on(event)
            return
        permit, reply = self.permit, self.reply
        permit.account_for(self.job, event)
        if isinstance(event, JobOutput):
            if event.tokens_so_far:
                self.is_decoding = True
                self.observation.begin("decode")
            self._pass_on(event)
        elif isinstance(event, JobStarted):
            self.observation.begin_prefill(event.computed_seconds)
        # Not before all have started, or a refused prompt would make the others' replies free.
        # And while another member could take over, the client is shown nothing.
        is_committed = self.attempt.has_output or not self.route.has_alternatives
        if not reply.has_started and permit.have_all_started and is_committed and not permit.error:
            reply.start(permit.prompt_tokens)

    def _pass_on(self, event: JobOutput) -> None:
        member = self.permit.target.member
        member.note_output(self.attempt)
        if not self.permit.error:
            self.reply.put(event.output)
        member.output_tokens += self.pacer.note(event)
