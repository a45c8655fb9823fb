"""The path of every request to a model: render, admit, execute, settle. It is all in `Pipeline._run`."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import structlog
from msgspec.structs import replace

from saltgate.billing.core.errors import InvalidInputError
from saltgate.engine.errors import InvalidRequestError
from saltgate.gateway.backends.routing.index import PrefixIndex
from saltgate.gateway.encoding import check_kind
from saltgate.gateway.errors import ApiError, internal_error, invalid
from saltgate.gateway.inference.admit import Admission
from saltgate.gateway.inference.execute import execute
from saltgate.gateway.inference.grammars import GrammarTrials
from saltgate.gateway.inference.idempotency import Idempotency, IdempotencyClaim
from saltgate.gateway.inference.permit import Permit
from saltgate.gateway.inference.reply import Reply
from saltgate.gateway.inference.request import InferenceRequest, Origin
from saltgate.gateway.inference.route import Route
from saltgate.gateway.inference.settle import Settlement
from saltgate.gateway.models.registry import ModelRegistry
from saltgate.gateway.prompts import Conversation
from saltgate.gateway.telemetry import metrics
from saltgate.gateway.telemetry.observation import Observation, Observer, Operation

_log = structlog.get_logger()


class ActiveRequest(NamedTuple):
    """A request from its admission until it is settled."""

    reply: Reply
    permit: Permit
    observation: Observation


@dataclass(frozen=True)
class Pipeline:
    models: ModelRegistry
    prefixes: PrefixIndex
    idempotency: Idempotency
    admission: Admission
    settlement: Settlement
    observer: Observer
    grammar_trials: GrammarTrials = field(default_factory=GrammarTrials)
    _running: dict[asyncio.Task[None], ActiveRequest] = field(default_factory=dict)

    @property
    def active(self) -> Collection[ActiveRequest]:
        return self._running.values()

    @property
    def running_count(self) -> int:
        return len(self._running)

    async def start(self, origin: Origin, asked: InferenceRequest) -> Reply:
        """Returns the reply once the request is admitted. A refusal raises, and leaves no record.

        An admitted request goes on in a task of its own, so it is settled whatever becomes of the client.
        """
        model = self.models.resolve(origin.caller, asked.model, asked.kind)
        observation = Observation(self.observer, _operation_of(asked), model.name, origin.trace_headers)
        observation.describe(origin.caller, asked.sampling)
        try:
            self.models.check_allowed(origin.caller, model.name)
            asked = _as_a_batch_line(asked) if origin.is_batch else asked
            asked = asked.with_tags(origin.tags) if origin.tags else asked
            # Under the name that was sent, so that a retry gets its reply even after that alias has moved.
            claim = await self.idempotency.claim(origin, asked)
            if isinstance(claim, Reply):
                observation.end_unrecorded(None)
                claim.context = model.max_model_len
                return claim
            check_kind(model.name, model.kind, asked.kind)
            route = Route(self.models, self.prefixes, self.grammar_trials, origin.caller, model, asked)
            run = self._run(route, claim, observation)
            active = await anext(run)
        except Exception as error:
            observation.end_unrecorded(error.code if isinstance(error, ApiError) else type(error).__name__)
            raise
        task = asyncio.create_task(_run_to_its_end(run, active.reply))
        self._running[task] = active
        task.add_done_callback(self._running.pop)
        return active.reply

    async def _run(
        self, route: Route, claim: IdempotencyClaim | None, observation: Observation
    ) -> AsyncIterator[ActiveRequest]:
        """The whole path. It yields once, to hand the dialect the reply that it then fills."""
        # Render and admit
        async with claim or nullcontext(), route, await self._admit(route, claim) as permit:
            reply = permit.new_reply(keeps_outputs=self.settlement.needs_outputs(permit, claim))
            observation.begin("queue")
            yield ActiveRequest(reply, permit, observation)

            # Execute
            longest = await execute(permit, reply, route, observation)
            while await self._fail_over(permit, reply, route):
                observation.begin_again()
                longest = await execute(permit, reply, route, observation)
            route.leave()

            # Settle
            observation.begin("settle")
            permit.requested_model = route.name_sent if route.name_sent != reply.model else None
            record, error = await self.settlement.settle(permit, reply, claim, observation.timings(longest))

        # The client sees the end only now, so that its next request finds all that this one held free.
        observation.end(record, error.code if error else None, reply.finish_reasons)
        reply.end(error or record)

    async def _admit(self, route: Route, claim: IdempotencyClaim | None) -> Permit:
        """A fallback's refusal is told only if nobody else will take the request."""
        request, target = await route.first_target()
        while True:
            try:
                return await self.admission.admit(route.caller, request, target, claim)
            except (ApiError, InvalidInputError):
                if not (route.is_a_fallback(target.model) and (found := await route.next_target())):
                    raise
                request, target = found

    async def _fail_over(self, permit: Permit, reply: Reply, route: Route) -> bool:
        """Moves a request that its member has failed to the next, unless its client has seen any of it."""
        if not (permit.error and permit.error.status >= 429 and reply.can_restart):
            return False
        failed = permit.target
        while found := await route.next_target():
            # If it cannot be moved, the member's failure is the error to tell.
            with suppress(ApiError, InvalidRequestError, InvalidInputError):
                await self.admission.move(permit, *found)
                reply.restart(permit.terms.price.model, permit.control, permit.funding.hold.rates)
                metrics.count(metrics.retries, failed.model.name, failed.member.name)
                return True
        return False

    async def cancel_and_settle(self) -> None:
        for request in self.active:
            request.reply.cancel()
        if self._running:
            await asyncio.wait(self._running)


async def _run_to_its_end(run: AsyncIterator[ActiveRequest], reply: Reply) -> None:
    try:
        await anext(run, None)
    except Exception as error:  # noqa: BLE001  (or the client would wait for ever)
        _log.error("request failed", id=reply.id, exc_info=error)
        reply.end(internal_error())


def _operation_of(request: InferenceRequest) -> Operation:
    if request.encoding:
        return "embeddings" if request.kind == "embedding" else "rerank"
    return "chat" if isinstance(request.prompts[0], Conversation) else "text_completion"


def _as_a_batch_line(request: InferenceRequest) -> InferenceRequest:
    """A line gets no implicit breakpoint, since a write would cost more than the input that it replaces."""
    if request.tier not in ("auto", "default"):
        raise invalid("service_tier", "A batch has a tier of its own; leave 'service_tier' out.")
    return replace(request, tier="batch", caching=replace(request.caching, implicit=False))
