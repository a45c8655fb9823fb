"""One request's way through a pool. To the request path, it looks like one engine's answer."""

import asyncio
from collections.abc import Callable

import structlog
from msgspec.structs import replace

from engine.messages import (
    Abort,
    Allow,
    Allowance,
    Delta,
    Event,
    Failed,
    Finished,
    Generate,
    Keep,
    Refused,
    Started,
)
from engine.sampling.params import SamplingParams
from gateway.backends.link import Lost
from gateway.backends.pool.member import Member
from gateway.backends.pool.members import Holding, Members
from gateway.backends.pool.routing import Held
from gateway.telemetry import metrics

_ATTEMPTS = 2  # a request that kills its engine must not take the whole pool

_log = structlog.get_logger()

_Ending = Finished | Refused | Failed


class Journey:
    """What the first engine to begin the prompt reused is what is billed, whichever engines come after it."""

    def __init__(self, members: Members, request: Generate, receive: Callable[[Event], None]) -> None:
        self._members = members
        self._request = request
        self._receive = receive
        self._at: Member | None = None
        self._is_prefill = self._is_aborted = self._has_replied = False
        self._reused: int | None = None
        self._furthest = 0  # in the prompt, at any engine
        self._reply: list[int] = []

    def steer(self, command: Allow | Abort) -> None:
        if isinstance(command, Allow):
            self._request = replace(self._request, allowance=command.allowance)
        self._is_aborted |= isinstance(command, Abort)
        if self._at and (self._is_aborted or not self._is_prefill):
            self._at.link.send(command)

    async def travel(self) -> None:
        ending: _Ending = Failed(self._request.request_id, "The request could not be routed.")
        try:
            ending = await self._attempts()
        except Exception as error:  # noqa: BLE001  (or the request would never be settled)
            _log.error("routing a request failed", exc_info=error)
        if isinstance(ending, Finished):
            reused = self._reused or 0
            computed = max(0, self._furthest - reused)
            ending = replace(ending, reused_tokens=reused, computed_prompt_tokens=computed)
        self._receive(ending)

    async def _attempts(self) -> _Ending:
        ending = await self._attempt()
        for _ in range(_ATTEMPTS - 1):
            if isinstance(ending, Lost) and not self._has_replied and self._members.ready("decode"):
                metrics.count(metrics.replica_retries, self._members.model)
                ending = await self._attempt()
        return ending

    async def _attempt(self) -> _Ending:
        members, request = self._members, self._request
        held = await members.look_up(request.prompt, request.salt, _keeps(request))
        if not (decoder := members.choose("decode", request, held)):
            return Failed(request.request_id, "No replica of the model is ready.")
        may_split = bool(members.ready("prefill"))
        holding = await self._find_holding(decoder, held, must_ask=may_split)
        new_tokens = len(request.prompt) - (holding.tokens if holding else 0)
        # Leased blocks are kept where their prompt is computed, so with a prefill pool, there.
        splits = may_split and (_keeps(request) or new_tokens >= members.config.prefill_min_tokens)
        if not (splits and (prefiller := members.choose("prefill", request, held))):
            return await self._decode(decoder, self._request, holding)

        prompt_alone = replace(
            request, sampling=SamplingParams(max_tokens=1), allowance=Allowance(0, final=True), grammar=None
        )
        ending = await self._visit(prefiller, prompt_alone, holding, is_prefill=True)
        if isinstance(ending, Refused) or (isinstance(ending, Finished) and ending.aborted):
            return ending
        is_prefilled = isinstance(ending, Finished)
        if is_prefilled:
            holding = await members.best_holding([prefiller], request.prompt, request.salt)
        else:
            metrics.count(metrics.replica_retries, members.model)
        if decoder.condition != "ready":
            decoder = members.choose("decode", request, held) or decoder
        rest = replace(self._request, retention=None) if is_prefilled else self._request
        return await self._decode(decoder, rest, holding)

    async def _find_holding(
        self, decoder: Member, held: dict[int, Held], *, must_ask: bool
    ) -> Holding | None:
        """Replicas answer only between steps, so they are asked only if another may have more."""
        members, request = self._members, self._request
        renewed = request.retention.renewed if request.retention else []
        leased = min(max((keep.stop for keep in renewed), default=0), members.reusable(request.prompt))
        if max((one.tokens for one in held.values()), default=0) < leased:
            others = members.connected()  # the directory has lost it, or knows it only roughly
        else:
            others = members.likely_holders(held, held.get(decoder.replica.number, Held()).tokens)
        if others or must_ask:
            return await members.best_holding(dict.fromkeys([decoder, *others]), request.prompt, request.salt)
        # `decoder` should have the lease, but may have lost its disk. Naming a peer costs nothing otherwise.
        copies = [one for one in members.likely_holders(held) if one is not decoder] if leased else []
        return Holding(copies[0], leased) if copies else None

    async def _decode(self, decoder: Member, request: Generate, holding: Holding | None) -> _Ending:
        ending = await self._visit(decoder, request, holding, is_prefill=False)
        if isinstance(ending, Finished) and self._reply:
            self._members.note(decoder, request.prompt + self._reply, request.salt)
        return ending

    async def _visit(
        self, member: Member, request: Generate, holding: Holding | None, *, is_prefill: bool
    ) -> _Ending:
        if self._is_aborted:
            return Finished(request.request_id, 0, 0, 0, aborted=True)
        peer, model = self._members.peer_of(member, holding), self._members.model
        ended: asyncio.Future[_Ending] = asyncio.get_running_loop().create_future()

        def receive(event: Event) -> None:
            if isinstance(event, Started) and event.transfer:
                metrics.count(metrics.transfers, model, event.transfer)
            if isinstance(event, _Ending):
                self._at = None
                ended.set_result(event)
            self._take(event)

        self._at, self._is_prefill = member, is_prefill
        self._members.note(member, request.prompt, request.salt, _keeps(request))
        metrics.count(metrics.replica_requests, model, member.replica.number)
        member.link.generate(replace(request, peer=peer, is_under_way=self._reused is not None), receive)
        return await ended

    def _take(self, event: Event) -> None:
        match event:
            case Started() if self._reused is None:
                self._reused = event.reused_tokens
                self._receive(event)
            case Delta() if not self._is_prefill:
                self._has_replied = True
                self._reply += event.token_ids if event.choice == 0 else ()
                self._receive(event)
            case Finished():
                self._furthest = max(self._furthest, event.reused_tokens + event.computed_prompt_tokens)


def _keeps(request: Generate) -> list[Keep]:
    return request.retention.renewed + request.retention.new if request.retention else []
