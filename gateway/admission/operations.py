"""What a worker asks of the admission store. `memory.py` and the script in `lua/` both carry it out.

The store knows counters by name. Limits come with each request, from the worker's catalog.
"""

from decimal import Context
from typing import Literal, NewType, Protocol

from msgspec import Struct

from saltgate.billing.caching.prefixes import Prefix
from saltgate.billing.caching.schemas import Coverage, Grant, LeasedTokens
from saltgate.billing.core.amounts import Amount

WINDOW_MS = 60_000
SILENCE_MS = 15_000
"""A worker that has not been heard from for this long is overdue, and its holds expire."""
DEAF_MS = 5_000
"""If the store has heard from nobody for this long, the fault was its own, and all start afresh."""
IDLE_MS = 600_000
"""A total that was loaded on demand is dropped when unused for this long, or at the latest twice as long."""
MOST_LOADED = 50_000
DROPPED_AT_ONCE = 100
"""How many loaded totals a batch may drop, beyond one for each of its operations."""

Digits = NewType("Digits", tuple[int, int, int, int])
"""An amount in units of 10^-30, as four digits in base 2^48, since a script's numbers are doubles.

The highest comes first, so they compare as their amounts do.
"""

_PLACES, _DIGIT = 30, 2**48 - 1
_ROOMY = Context(prec=100)


def to_digits(amount: Amount) -> Digits:
    return from_units(round(amount.decimal.scaleb(_PLACES, _ROOMY)))


def from_digits(digits: Digits) -> Amount:
    return Amount(f"{to_units(digits)}e-{_PLACES}")


def to_units(digits: Digits) -> int:
    first, second, third, fourth = digits
    return first << 144 | second << 96 | third << 48 | fourth


def from_units(units: int) -> Digits:
    return Digits((units >> 144, units >> 96 & _DIGIT, units >> 48 & _DIGIT, units & _DIGIT))


class Quota(Struct, frozen=True):
    name: str
    limit: int


class Cap(Struct, frozen=True):
    """What was spent under `name`, and what is held under it, may come to `limit` together.

    A total that the store lacks is 0, unless the cap has a `generation`. Such a total is loaded on demand,
    and the verdict is "unloaded" until the store has it in that generation or a later one.
    """

    name: str
    limit: Digits
    generation: int | None = None


class Pending(Struct, frozen=True):
    """A prefix that is about to be leased, from `start` on and with `snapshots`. It counts meanwhile."""

    prefix: Prefix
    start: int
    snapshots: tuple[int, ...] = ()


class Hold(Struct, frozen=True, kw_only=True):
    """What one request has taken: `amount` of each cap, one of each slot, and `tokens` of each token rate."""

    id: str
    admitted_ms: int
    amount: Digits = to_digits(Amount())
    caps: list[Cap] = []
    slots: list[Quota] = []
    request_rates: list[Quota] = []
    tokens: int = 0
    token_rates: list[Quota] = []
    pending: Pending | None = None


class Admit(Struct, frozen=True):
    """Take the hold and count a request, if it fits; otherwise change nothing.

    Of each token rate only `tokens_needed` must be free, however many the hold takes.
    """

    hold: Hold
    tokens_needed: int


class Grow(Struct, frozen=True):
    """Replace a hold, if the new amount fits."""

    hold: Hold


class Move(Struct, frozen=True):
    """Replace a hold, if `added` would be admitted in its place; otherwise change nothing.

    `added` has all the caps of `hold`, but only the slots and rates that the old one lacks. The verdict is on
    `added`, and the request is counted in its rates alone.
    """

    hold: Hold
    added: Hold
    tokens_needed: int


class Amend(Struct, frozen=True):
    """Replace a hold, if it exists, with one that takes no more."""

    hold: Hold


class AmendTokens(Amend, frozen=True):
    """An `Amend` that differs from the hold only in its `tokens`, so the store need look at nothing else."""


class Release(Struct, frozen=True):
    hold_id: str


class AddToRate(Struct, frozen=True):
    """Add to a rate, for a minute from `at_ms`. What goes past `limit` counts in later minutes."""

    name: str
    count: int
    at_ms: int
    limit: int | None = None


class RaiseTotals(Struct, frozen=True):
    """What the database says was spent, by the name of the cap. A lower total than before is ignored.

    So is one of those `on_demand` that is neither watched nor loaded.
    """

    spent: dict[str, Digits]
    on_demand: dict[str, Digits] = {}


class WatchTotal(Struct, frozen=True):
    """Keep what a total is raised to from now on, because this worker is about to read it.

    What the store has of an earlier `generation` is dropped. That is the only way in which a total falls.
    """

    name: str
    generation: int


class LoadTotal(Struct, frozen=True):
    """Make a total known, with what was read after this worker's `WatchTotal` was applied.

    It does nothing if the total was dropped since, or if any worker has joined or been retired, because the
    store may then have missed a higher total.
    """

    name: str
    spent: Digits


class ForgetTotals(Struct, frozen=True):
    """Drop what was spent under caps that no request can have any more."""

    names: list[str]


class KeepAlive(Struct, frozen=True):
    """Keep a dead worker's holds from expiring, because its spool has yet to be replayed."""

    worker_id: str


class Retire(Struct, frozen=True):
    """Forget a worker, and release its holds."""

    worker_id: str


class Find(Struct, frozen=True):
    """Ask for a prefix's `Coverage`, as it is before this.

    Then take `hold`, if no more than `most_before` is leased and nobody else is writing its pending
    snapshots or, if it has none, its pending blocks.
    """

    prefix: Prefix
    hold: Hold | None = None
    most_before: LeasedTokens = LeasedTokens()


class PurgeLeases(Struct, frozen=True):
    """A tenant's leases from before `epoch` no longer count."""

    tenant_id: str
    epoch: int


class Restored(Struct, frozen=True):
    """All the database's leases have been granted."""

    hold: None = None


Question = Admit | Grow | Move | Find | Restored
Operation = (
    Question
    | Amend
    | Release
    | AddToRate
    | RaiseTotals
    | WatchTotal
    | LoadTotal
    | ForgetTotals
    | KeepAlive
    | Retire
    | Grant
    | PurgeLeases
)


class Join(Struct, frozen=True):
    """Make `holds` this worker's only ones. Those of `roster` that the store does not know are awaited.

    `history` is the last minute's usage. Only the first worker's is taken.
    """

    holds: list[Hold]
    roster: list[str]
    history: list[AddToRate]


class OperationBatch(Struct, frozen=True):
    """One exchange's operations, which the store applies atomically and in order.

    `after` is the `serial` of the last batch that the worker saw applied, or 0. Unless the store agrees, the
    worker is lost and must join. If the store is behind, it has lost data, and awaits every worker.
    """

    worker_id: str
    after: int
    serial: int
    now_ms: int
    operations: list[Operation]
    join: Join | None = None


class Reading(Struct, frozen=True, array_like=True):
    """A rate before the request, with what is held and owed.

    The request would fit in `wait_ms`, and all is forgotten in `reset_ms`.
    """

    used: int
    wait_ms: int
    reset_ms: int


class Verdict(Struct, frozen=True, array_like=True):
    """The answer to a `Question`. The lists follow those of the hold, and leave the hold itself out."""

    decision: Literal["granted", "refused", "closed", "unloaded"]
    committed: list[Digits] = []
    running: list[int] = []
    requests: list[Reading] = []
    tokens: list[Reading] = []
    coverage: Coverage | None = None


class BatchResult(Struct, frozen=True, array_like=True):
    """The store's answer to a batch.

    While any worker is `awaited`, its holds are unknown, so every verdict is "closed". So is the verdict on a
    `Find` while the store `lacks_leases`, which it may after a loss or a worker's death.
    """

    lost: bool
    verdicts: list[Verdict] = []
    awaited: list[str] = []
    overdue: list[str] = []
    lacks_leases: bool = False


class AdmissionStoreError(Exception):
    """The store is out of reach, and the batch may or may not have been applied."""


class AdmissionStore(Protocol):
    is_shared: bool

    async def apply(self, batch: OperationBatch) -> BatchResult: ...
    async def close(self) -> None: ...
