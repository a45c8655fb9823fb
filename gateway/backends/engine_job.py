"""One job at our own engine: from its request and the engine's events to the backend's."""

import math

from saltgate.billing.metering.schemas import Speculation
from saltgate.engine import messages
from saltgate.engine.errors import InvalidRequestError, NoRoomError
from saltgate.gateway.backends.engine_base import EngineClient
from saltgate.gateway.backends.interface import BackendUsage, Emit, Job, JobOutput, JobStarted
from saltgate.gateway.backends.output import Output
from saltgate.gateway.errors import ApiError, invalid, model_failed


class EngineJob:
    def __init__(self, job: Job, emit: Emit) -> None:
        self._job = job
        self._emit = emit
        self._first_choice = job.first_choice
        self._echo = job.rendered.preparation.echo
        self._produced = [0] * job.sampling.n
        new_reader = job.rendered.new_reader
        self._readers = [new_reader() if new_reader else None for _ in self._produced]

    async def run_on(self, engine: EngineClient) -> None:
        job = self._job
        try:
            ending = await engine.generate(self._request(), job.control, self._receive, job.rendered.images)
        except InvalidRequestError as error:  # about an image, which is decoded only when the engine wants it
            raise invalid(error.param, str(error)) from error
        self._emit(_usage(ending))

    def _request(self) -> messages.Generate:
        job, rendered = self._job, self._job.rendered
        request = messages.Generate(
            job.id,
            rendered.token_ids,
            job.sampling,
            job.salt,
            job.control.allowance,
            job.retention,
            job.grammar,
            job.scheduling,
            opens_turn=rendered.opens_turn,
            tiles=rendered.images.tiles,
        )
        return rendered.preparation.applied_to(request)

    def _receive(self, event: messages.Progress) -> None:
        if isinstance(event, messages.Delta):
            choice = event.choice
            self._produced[choice] = tokens = self._produced[choice] + len(event.token_ids)
            delta = self._echo.added_to(event) if self._echo else event
            output = Output.read(self._first_choice + choice, delta, self._readers[choice])
            self._emit(JobOutput(output, tokens))
        elif isinstance(event, messages.Started):
            self._emit(JobStarted(event.reused_tokens, computed_seconds=event.computed_seconds))
        elif self._echo:
            self._echo.note(event)


def _usage(ending: messages.Event) -> BackendUsage:
    """Raises unless the engine finished the request."""
    match ending:
        case messages.Finished():
            return BackendUsage(
                ending.computed_prompt_tokens,
                ending.reused_tokens,
                ending.output_tokens,
                ending.aborted,
                speculation=Speculation(ending.drafted_tokens, ending.accepted_tokens),
            )
        case messages.NoRoom():
            raise NoRoomError
        case messages.Refused():
            message = "The model is too busy to begin this request in time. It costs nothing."
            retry = {"retry-after": str(math.ceil(ending.late_seconds))}
            raise ApiError(503, "overloaded", message, headers=retry)
    assert isinstance(ending, messages.Failed)
    raise model_failed(ending.message)
