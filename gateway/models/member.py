"""One engine or upstream of a model, as a worker sees it: its load, and whether it should get requests."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from saltgate.billing.models.schemas import MemberState
from saltgate.billing.prices.offers import SCHEDULED_TIERS, ScheduledTier
from saltgate.gateway.backends.interface import Backend, MemberError
from saltgate.gateway.backends.throughput import Throughput
from saltgate.gateway.errors import ApiError
from saltgate.gateway.models.breaker import CircuitBreaker
from saltgate.gateway.prompts import Conversation, Prompt

_REMEMBERED_ATTEMPTS = 64
_LONGEST_BACK_OFF_SECONDS = 30


class Policy(NamedTuple):
    """A member's place in its pool. `most_requests` is this worker's share of its `max_requests`."""

    weight: int = 1
    priority: int = 0
    most_requests: float = math.inf
    is_draining: bool = False
    tiers: tuple[ScheduledTier, ...] = SCHEDULED_TIERS
    first_token_seconds: float = math.inf


@dataclass(eq=False)
class RunningAttempt:
    """A request at a member.

    `can_move` says whether it could still begin again elsewhere, and `fail` stops it with an error.
    """

    tenant_id: str
    prompt_tokens: int
    can_move: Callable[[], bool]
    fail: Callable[[ApiError], None]
    began_at: float = field(default_factory=time.monotonic)
    has_output: bool = False
    is_overdue: bool = False


class FirstToken(NamedTuple):
    seconds: float
    prompt_tokens: int


class Member:
    """`load` counts the requests that have chosen it. `attempts` are those of them that it is executing."""

    def __init__(self, name: str, backend: Backend) -> None:
        self.name = name
        self.backend = backend
        self.policy = Policy()
        self.breaker = CircuitBreaker()
        self.load = 0
        self.attempts: set[RunningAttempt] = set()
        self.first_tokens: deque[FirstToken] = deque(maxlen=_REMEMBERED_ATTEMPTS)
        self.heard_at = 0.0
        self.output_tokens = 0  # that it has sent this worker
        self.throughput = Throughput()
        self._busy_until = 0.0

    @property
    def health(self) -> tuple[MemberState, str]:
        if self.backend.is_starting:
            return "loading", ""
        if not self.backend.is_ready:
            return "down", self.backend.problem
        return (
            ("down", self.breaker.cause) if self.breaker.is_open_for_all else ("up", self.backend.description)
        )

    @property
    def has_room(self) -> bool:
        return self.load < self.policy.most_requests and time.monotonic() >= self._busy_until

    def takes(self, tier: str) -> bool:
        has_the_tier = tier not in SCHEDULED_TIERS or tier in self.policy.tiers
        return has_the_tier and self.backend.takes_jobs and not self.policy.is_draining

    def is_well_for(self, tenant_id: str) -> bool:
        backend = self.backend
        return (backend.is_ready or backend.is_starting) and self.breaker.allows(tenant_id)

    def begin(self, attempt: RunningAttempt) -> None:
        self.attempts.add(attempt)
        self.breaker.note_attempt(attempt.tenant_id)

    def note_output(self, attempt: RunningAttempt) -> None:
        self.heard_at = time.monotonic()
        if not attempt.has_output:
            attempt.has_output = True
            if not attempt.is_overdue:
                self.first_tokens.append(FirstToken(self.heard_at - attempt.began_at, attempt.prompt_tokens))

    def end(self, attempt: RunningAttempt, error: ApiError | None) -> None:
        """An engine's errors count for nothing, since its supervisor judges it."""
        self.attempts.remove(attempt)
        if attempt.is_overdue:  # it has been counted as a failure
            return
        if error is None and attempt.has_output:
            self.breaker.note_success()
        elif isinstance(error, MemberError) and error.status == 429:
            pause = min(int(error.headers["retry-after"]), _LONGEST_BACK_OFF_SECONDS)
            self._busy_until = time.monotonic() + pause
        elif isinstance(error, MemberError) and error.status >= 500:
            self.breaker.note_failure(attempt.tenant_id, error.cause)


def able_to_show(prompt: Prompt, members: list[Member]) -> list[Member]:
    """For a prompt with images, the members that may take them. All, if none does or it has none."""
    if len(members) > 1 and isinstance(prompt, Conversation) and prompt.all_images:
        return [one for one in members if one.backend.capabilities.takes_images is not False] or members
    return members
