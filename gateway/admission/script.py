"""The script that applies a batch on Redis, and the form in which it takes one.

Redis has one thread, and Lua is slow at tables. So an operation is one flat list: the names of a module and
of its function, and that function's arguments.
"""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

import msgspec
from msgspec.structs import asdict

from saltgate.billing.caching.prefixes import HASH_LENGTH
from saltgate.billing.caching.schemas import REMEMBERED_MS, Grant
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission.operations import BatchResult, Hold, OperationBatch

STATE_VERSION = 3
"""It is part of the keys' names, and rises with any change to what the script stores."""

_CONSTANTS = {
    "WINDOW_MS": op.WINDOW_MS,
    "SILENCE_MS": op.SILENCE_MS,
    "DEAF_MS": op.DEAF_MS,
    "IDLE_MS": op.IDLE_MS,
    "MOST_LOADED": op.MOST_LOADED,
    "DROPPED_AT_ONCE": op.DROPPED_AT_ONCE,
    "REMEMBERED_MS": REMEMBERED_MS,
    "WIDTH": HASH_LENGTH,
}
_MODULES = ("workers", "money", "rates", "holds", "loaded", "leases")

_Arguments = tuple[object, ...]

_pack = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(BatchResult)


def _source(name: str) -> str:
    return (files("saltgate.gateway.admission") / "lua" / f"{name}.lua").read_text("utf-8")


SCRIPT = "\n".join(
    [
        *(f"local {name} = {value}" for name, value in _CONSTANTS.items()),
        _source("state"),
        *(f"function modules.{name}()\n{_source(name)}end" for name in _MODULES),
        _source("batch"),
    ]
)


def encode(batch: OperationBatch) -> bytes:
    """The script's one argument."""
    operations = [_CALLS[type(one)](one) for one in batch.operations]
    joining = batch.join and _joining(batch.join)
    return _in_a_row(batch.worker_id, batch.after, batch.serial, batch.now_ms, operations, joining)


def decode(reply: bytes) -> BatchResult:
    return _decoder.decode(reply)


def _in_a_row(*values: object) -> bytes:
    """Up to 15 values without a list around them, which `cmsgpack.unpack` returns as so many results."""
    return _pack(values)[1:]


def _packed(hold: Hold) -> msgspec.Raw:
    """What Redis keeps of a hold. It goes as a string, since `cmsgpack` does not know the type for bytes."""
    pending = hold.pending and asdict(hold.pending) | {"prefix": asdict(hold.pending.prefix)}
    packed = _in_a_row(
        hold.tokens,
        hold.amount,
        [cap.name for cap in hold.caps],
        [slot.name for slot in hold.slots],
        [rate.name for rate in hold.token_rates],
        pending,
    )
    return msgspec.Raw(b"\xdb%b%b" % (len(packed).to_bytes(4), packed))


def _with_limits(hold: Hold) -> _Arguments:
    limits: list[object] = [cap.limit for cap in hold.caps]
    limits += [quota.limit for quota in hold.slots + hold.request_rates + hold.token_rates]
    generations = [(cap.name, cap.generation) for cap in hold.caps if cap.generation is not None]
    return hold.id, _packed(hold), limits, generations or False


def _admission(hold: Hold, tokens_needed: int) -> _Arguments:
    return *_with_limits(hold), [rate.name for rate in hold.request_rates], hold.admitted_ms, tokens_needed


def _finding(find: op.Find) -> _Arguments:
    writing = (find.hold.id, _packed(find.hold), find.most_before) if find.hold and find.hold.pending else ()
    return asdict(find.prefix), *writing


def _joining(join: op.Join) -> _Arguments:
    holds = [
        (hold.id, _packed(hold), [rate.name for rate in hold.request_rates], hold.admitted_ms)
        for hold in join.holds
    ]
    return holds, join.roster, [(one.name, one.count, one.at_ms) for one in join.history]


# No argument may be None: Lua would take the list to end there.
_CALLS: dict[type, Callable[[Any], _Arguments]] = {
    op.Admit: lambda one: ("holds", "admit", *_admission(one.hold, one.tokens_needed)),
    op.Grow: lambda one: ("holds", "grow", *_with_limits(one.hold)),
    op.Move: lambda one: (
        ("holds", "move", one.hold.id, _packed(one.hold), *_admission(one.added, one.tokens_needed))
    ),
    op.Amend: lambda one: ("holds", "amend", one.hold.id, _packed(one.hold)),
    op.AmendTokens: lambda one: ("holds", "amend_tokens", one.hold.id, one.hold.tokens),
    op.Release: lambda one: ("holds", "release", one.hold_id),
    op.AddToRate: lambda one: ("rates", "add", one.name, one.count, one.at_ms, one.limit or False),
    op.RaiseTotals: lambda one: ("money", "raise", [*one.spent], [*one.spent.values()], one.on_demand),
    op.ForgetTotals: lambda one: ("money", "forget", one.names),
    op.WatchTotal: lambda one: ("loaded", "watch", one.name, one.generation),
    op.LoadTotal: lambda one: ("loaded", "load", one.name, one.spent),
    op.KeepAlive: lambda one: ("workers", "keep_alive", one.worker_id),
    op.Retire: lambda one: ("workers", "retire", one.worker_id),
    op.Find: lambda one: ("leases", "find", *_finding(one)),
    op.Restored: lambda _: ("leases", "restored"),
    op.PurgeLeases: lambda one: ("leases", "purge", one.tenant_id, one.epoch),
    Grant: lambda one: ("leases", "grant", asdict(one.prefix), one.spans),
}
