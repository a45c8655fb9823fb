"""One request's way through a pool. To the request path, it looks like one engine's answer."""

from array import array
from collections.abc import Sequence

from msgspec.structs import replace

from saltgate.engine.messages import (
    Delta,
    Event,
    Failed,
    Finished,
    Generate,
    NoRoom,
    Progress,
    Started,
)
from saltgate.engine.text.chat_images import PromptImages
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.link import Lost, Receive
from saltgate.gateway.backends.pool.itinerary import Itinerary, Leg, keeps_of
from saltgate.gateway.backends.pool.members import Members
from saltgate.gateway.telemetry import metrics

_ATTEMPTS = 2  # a request that kills its engine must not take the whole pool


class RoutedRequest:
    """Sends one job along its itinerary, and retries it if its replica is lost.

    What the first engine to begin the prompt reused is what is billed, whichever engines come after it.
    """

    _leg: Leg  # the one that is under way

    def __init__(
        self, members: Members, request: Generate, control: JobControl, receive: Receive, images: PromptImages
    ) -> None:
        self._members = members
        self._request = request
        self._control = control
        self._receive = receive
        self._images = images
        self._reused: int | None = None
        self._furthest = 0  # in the prompt, at any engine
        self._has_replied = False
        self._reply = array("I")  # of the first choice

    async def run(self) -> Event:
        """Returns the last event."""
        members, request = self._members, self._request
        for attempt in range(_ATTEMPTS):
            if attempt:
                metrics.count(metrics.replica_retries, members.model)
            itinerary = Itinerary(members, request)
            async for leg in itinerary.legs():
                itinerary.ending = ending = await self._send(leg)
                if isinstance(ending, Finished):
                    self._furthest = max(self._furthest, ending.reused_tokens + ending.computed_prompt_tokens)
            if self._has_replied or not (isinstance(itinerary.ending, Lost) and members.ready("decode")):
                break
        if isinstance(itinerary.ending, Finished) and self._reused is not None:
            self._note_reply(leg, self._reply)
        return self._last_event(itinerary.ending)

    async def _send(self, leg: Leg) -> Event:
        if not (keeps_of(leg.request) or self._control.is_aborted):
            self._note_taken(leg)
        request = replace(
            leg.request,
            allowance=leg.request.allowance if leg.is_prefill else self._control.allowance,
            peer=self._members.peer_of(leg.member, leg.source),
            is_under_way=self._reused is not None,
        )
        self._leg = leg
        return await leg.member.link.generate(request, self._control, self._pass_on, self._images)

    def _pass_on(self, event: Progress) -> None:
        if isinstance(event, Delta):
            if self._leg.is_prefill:
                return
            self._has_replied = True
            if not event.choice:
                self._reply.extend(event.token_ids)
        elif isinstance(event, Started) and not self._note_start(self._leg, event):
            return
        self._receive(event)

    def _note_start(self, leg: Leg, started: Started) -> bool:
        """Returns whether this replica is the first to start the prompt."""
        if keeps_of(leg.request):  # until now it could refuse
            self._note_taken(leg)
        if started.transfer:
            metrics.count(metrics.transfers, self._members.model, started.transfer)
        if is_first := self._reused is None:
            self._reused = started.reused_tokens
        return is_first

    def _note_taken(self, leg: Leg) -> None:
        members, request = self._members, leg.request
        if members.has_choice:
            members.note(leg.member, request.prompt, request.salt, request.tiles, keeps_of(request))
        metrics.count(metrics.replica_requests, members.model, leg.member.replica.number)

    def _note_reply(self, leg: Leg, reply: Sequence[int]) -> None:
        members, request = self._members, leg.request
        if members.has_choice:
            members.flush_notes(request.salt)  # the prompt's are enough to route the next turn
        if reply or not members.has_choice:
            tokens = array("I", request.prompt)
            tokens.extend(reply)
            keeps = () if members.has_choice else keeps_of(request)
            members.note(leg.member, tokens, request.salt, request.tiles, keeps)

    def _last_event(self, ending: Event) -> Event:
        if isinstance(ending, Finished):
            reused = self._reused or 0
            return replace(
                ending, reused_tokens=reused, computed_prompt_tokens=max(0, self._furthest - reused)
            )
        if isinstance(ending, NoRoom) and self._reused is not None:
            # It was told that it writes. Failing is free, and a write that nobody keeps would not be.
            return Failed(ending.request_id, "Its replica stopped, and no other has room for its lease.")
        return ending
