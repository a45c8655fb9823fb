"""What the clients saw. Each reply goes to a file, so that memory does not grow with the run."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TextIO

from harness.programs import wait_for

Ending = Literal["finished", "failed", "cut"]
"""A reply that was `cut` began, and then its client left or its connection broke. It may have been billed."""

_MOST_EXAMPLES = 10


@dataclass(frozen=True, eq=False)
class Tenant:
    """Its `own_refusal` is how its limits end a request when nothing is wrong."""

    id: str
    key: str
    shard: int
    is_prepaid: bool = False
    own_refusal: str | None = None


class Usage(NamedTuple):
    uncached: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0
    cost: str = "0"


_NOTHING = Usage()


class ShardWatch:
    """Whether a shard's tenants may get errors now, and for how long they have gone without a reply."""

    def __init__(self) -> None:
        self.spared_since = -math.inf
        self.served_at = self.failed_at = time.monotonic()
        self.longest_gap = 0.0

    @property
    def is_exposed(self) -> bool:
        return self.spared_since == math.inf

    def expose(self) -> None:
        self.spared_since = math.inf

    def spare(self) -> None:
        if self.is_exposed:
            self.spared_since = time.monotonic()

    def note_served(self) -> None:
        now = time.monotonic()
        self.longest_gap, self.served_at = max(self.longest_gap, now - self.served_at), now


class Seen:
    def __init__(self, replies: TextIO, shards: int) -> None:
        self.replies = replies
        self.shards = [ShardWatch() for _ in range(shards)]
        self.phase = "the start"
        self.sent = self.finished = self.leased_reads = 0
        self.other_endings: Counter[str] = Counter()
        self.unanswered: Counter[str] = Counter()  # by tenant: requests whose id no client learned
        self.writes: Counter[tuple[str, int]] = Counter()  # by tenant and document
        self.problem_count = 0
        self._problems: list[str] = []
        self._have_spent: set[Tenant] = set()
        self._are_at_limit: set[Tenant] = set()

    @property
    def problems(self) -> list[str]:
        more = self.problem_count - len(self._problems)
        return self._problems + ([f"the clients saw {more} more problems"] if more else [])

    def wait_until_at_limit(self, tenants: Sequence[Tenant]) -> None:
        """Until each has, from now on, spent something and then been refused."""
        self._have_spent, self._are_at_limit = set(), set()
        wait_for(lambda: self._are_at_limit.issuperset(tenants))

    def note_reply(self, request_id: str, tenant: Tenant, ending: Ending, usage: Usage = _NOTHING) -> None:
        self.replies.write(f"{request_id},{tenant.id},{ending},{','.join(map(str, usage))}\n")
        if ending == "finished":
            self.finished += 1
            self._have_spent.add(tenant)

    def note_error(self, tenant: Tenant, error: str, began: float) -> None:
        """It is a problem, unless a fault could reach the tenant's shard at some time during the request."""
        self.other_endings[error] += 1
        if error != tenant.own_refusal:
            (shard := self.shards[tenant.shard]).failed_at = time.monotonic()
            if began > shard.spared_since:
                self.note_problem(
                    f"{tenant.id} got {error} during {self.phase}, which spared its shard {tenant.shard}"
                )
        elif tenant in self._have_spent:
            self._are_at_limit.add(tenant)

    def note_problem(self, problem: str) -> None:
        self.problem_count += 1
        if len(self._problems) < _MOST_EXAMPLES:
            self._problems.append(problem)
