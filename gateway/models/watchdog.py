"""Finds members that hang or lag, which no error reveals, and moves their requests elsewhere."""

import asyncio
import time
from collections.abc import Callable, Iterable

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


class MemberWatchdog:
    """It has no fixed timeout, since none suits both a short prompt on a GPU and a long one on a CPU."""

    def __init__(self, models: Callable[[], Iterable[ServedModel]]) -> None:
        self._models = models
        self._asking: dict[Member, asyncio.Task[None]] = {}

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(_ROUND_SECONDS)
                for model in self._models():
                    for member in model.members:
                        if not member.backend.is_ready:  # its failures have a cause, and end with that
                            member.breaker.reset()
                        if member.attempts and member is not model.engine:  # which has a supervisor
                            self._examine(model, member, time.monotonic())
        finally:
            for task in self._asking.values():
                task.cancel()

    def _examine(self, model: ServedModel, member: Member, now: float) -> None:
        waiting = [one for one in member.attempts if not one.has_output]
        for attempt in waiting:
            if now - attempt.began_at > member.policy.first_token_seconds:
                attempt.fail(_too_slow("it sent no token within first_token_timeout_ms"))
        if not model.has_alternatives:
            return
        silent_since = max(member.heard_at, min(one.began_at for one in member.attempts))
        if now - silent_since > _SILENCE_SECONDS and member not in self._asking:
            self._asking[member] = task = asyncio.create_task(_move_if_frozen(member))
            task.add_done_callback(lambda _: self._asking.pop(member))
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
