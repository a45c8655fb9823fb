"""Finds members that hang or lag, which no error reveals, and moves their requests elsewhere."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable

from saltgate.gateway.backends.interface import MemberError
from saltgate.gateway.errors import ApiError
from saltgate.gateway.models.member import Member, RunningAttempt
from saltgate.gateway.models.model import ServedModel

_ROUND_SECONDS = 0.05
_SILENCE_SECONDS = 0.25  # after which a member that owes output is asked whether it is there
_ASK_AGAIN_SECONDS = 1
_LEAST_PATIENCE_SECONDS = 1.0
_TIMES_SLOWER = 3
_IS_SLOW = "it is much slower to its first token than the other members"
_THE_GATEWAY = ""  # in place of a tenant's id

_Check = Callable[[Member], Coroutine[None, None, None]]


class MemberWatchdog:
    """It has no fixed timeout, since none suits both a short prompt on a GPU and a long one on a CPU."""

    def __init__(self, models: Callable[[], Iterable[ServedModel]]) -> None:
        self._models = models
        self._watched: dict[Member, ServedModel] = {}
        self._checks: dict[tuple[_Check, Member], asyncio.Task[None]] = {}

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(_ROUND_SECONDS)
                # An engine has its supervisor. A removed member is watched until its last request ends.
                present = {
                    one: model for model in self._models() for one in model.members if one is not model.engine
                }
                self._watched = {one: model for one, model in self._watched.items() if one.load} | present
                for member, model in self._watched.items():
                    if not member.backend.is_ready:  # its failures have a cause, and end with that
                        member.breaker.reset()
                    if member.breaker.is_in_doubt:
                        self._start(_eject_for_all_if_it_fails, member)
                    if member.attempts:
                        self._examine(model, member, may_move=model.has_alternatives or member not in present)
        finally:
            for task in self._checks.values():
                task.cancel()

    def _start(self, check: _Check, member: Member) -> None:
        if (check, member) not in self._checks:
            self._checks[check, member] = task = asyncio.create_task(check(member))
            task.add_done_callback(lambda _: self._checks.pop((check, member)))

    def _examine(self, model: ServedModel, member: Member, *, may_move: bool) -> None:
        now = time.monotonic()
        waiting = [one for one in member.attempts if not one.has_output]
        for attempt in waiting:
            if now - attempt.began_at > member.policy.first_token_seconds:
                attempt.fail(_too_slow("it sent no token within first_token_timeout_ms"))
        if not may_move:
            return
        silent_since = max(member.heard_at, min(one.began_at for one in member.attempts))
        if now - silent_since > _SILENCE_SECONDS:
            self._start(_move_if_frozen, member)
        for attempt in waiting:
            if not attempt.is_overdue and _is_overdue(attempt, model, member, now):
                attempt.is_overdue = True
                member.breaker.note_failure(attempt.tenant_id, _IS_SLOW)
            if attempt.is_overdue and member.breaker.is_open and attempt.can_move():
                attempt.fail(_too_slow(_IS_SLOW))


async def _move_if_frozen(member: Member) -> None:
    if not await member.backend.responds():
        for attempt in [one for one in member.attempts if one.can_move()]:
            attempt.fail(_too_slow("it does not answer"))
    await asyncio.sleep(_ASK_AGAIN_SECONDS)


async def _eject_for_all_if_it_fails(member: Member) -> None:
    """A request of our own tells a broken member from one tenant's bad prompts."""
    member.breaker.is_in_doubt = False
    if not await member.backend.answers() and member.breaker.is_open:
        member.breaker.note_failure(_THE_GATEWAY, member.breaker.cause)
    await asyncio.sleep(_ASK_AGAIN_SECONDS)


def _is_overdue(attempt: RunningAttempt, model: ServedModel, member: Member, now: float) -> bool:
    """Whether it has waited several times as long as any request lately has at one of the member's equals."""
    if (waited := now - attempt.began_at) < _LEAST_PATIENCE_SECONDS:
        return False
    equals = (
        one for one in model.members if one is not member and one.policy.priority == member.policy.priority
    )
    return any(
        waited > _TIMES_SLOWER * _longest_wait(one, attempt.prompt_tokens, now)
        for one in equals
        if one.first_tokens and one.health[0] == "up" and not one.policy.is_draining
    )


def _longest_wait(member: Member, prompt_tokens: int, now: float) -> float:
    """The longest that a first token has lately taken there, scaled up if the prompt is longer than any."""
    waits = [one.seconds for one in member.first_tokens]
    waits += [now - one.began_at for one in member.attempts if not one.has_output]
    return max(waits) * max(1, prompt_tokens / max(1, *(one.prompt_tokens for one in member.first_tokens)))


def _too_slow(cause: str) -> MemberError:
    told = ApiError(504, "upstream_timeout", "The model did not answer in time. This request costs nothing.")
    return MemberError(told, cause)
