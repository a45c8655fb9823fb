"""Each member's load as one worker sees it, and the sum of what all workers see."""

import math
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from saltgate.billing.activity.status import LoadState, MemberLoad
from saltgate.billing.models.schemas import MemberState
from saltgate.gateway.backends.engine_base import EngineBase
from saltgate.gateway.models.member import Member
from saltgate.gateway.models.model import ServedModel

_BEST_FIRST: list[LoadState] = ["ready", "draining", "loading", "down"]


class SeenLoad(Struct, frozen=True):
    """An engine reports its whole load to each worker. Of an upstream, a worker knows only its own share.

    `engine_id` tells the engines of two servers on one host apart.
    """

    load: MemberLoad
    is_a_share: bool = False
    engine_id: str = ""


def loads_of(model: ServedModel, host: str) -> Iterator[SeenLoad]:
    health = model.health
    for name, (state, _) in model.absent.items():
        yield SeenLoad(MemberLoad(model=model.name, member=name, state=_state(state, is_draining=False)))
    for member in model.members:
        shown = _state(health[member.name][0], is_draining=member.policy.is_draining)
        idle = MemberLoad(model=model.name, member=member.name, state=shown)
        if isinstance(member.backend, EngineBase):
            yield from _of_engines(idle, member.backend, host)
        else:
            yield SeenLoad(_of_upstream(idle, member), is_a_share=True)


def combined(seen: Iterable[SeenLoad]) -> list[MemberLoad]:
    """One load for each engine, replica and upstream, in the worst state that any worker sees it in."""
    loads: dict[tuple[str, str, str, int, str], MemberLoad] = {}
    for one in seen:
        new = one.load
        key = new.model, new.member, new.host or "", new.replica or 0, one.engine_id
        if known := loads.get(key):
            state = max(known.state, new.state, key=_BEST_FIRST.index)
            whole = _added(known, new) if one.is_a_share else max(known, new, key=lambda load: load.running)
            new = replace(whole, state=state)
        loads[key] = new
    return [loads[key] for key in sorted(loads)]


def _state(state: MemberState, *, is_draining: bool) -> LoadState:
    if state == "up":
        return "draining" if is_draining else "ready"
    return "loading" if state == "loading" else "down"


def _of_engines(idle: MemberLoad, backend: EngineBase, host: str) -> Iterator[SeenLoad]:
    for engine in backend.client.loads():
        own = replace(idle, host=host if engine.replica is None else None, replica=engine.replica)
        if engine.replica is not None:
            own = replace(own, state="draining" if idle.state == "draining" else "ready")
            own = replace(own, state=engine.condition) if engine.condition != "ready" else own
        if (report := engine.report) is not None:
            own = replace(
                own,
                running=report.running,
                waiting=report.waiting,
                capacity=report.capacity,
                prompt_tokens_per_second=engine.prompt_tokens_per_second,
                output_tokens_per_second=engine.output_tokens_per_second,
            )
        yield SeenLoad(own, engine_id=report.engine_id if report and engine.replica is None else "")


def _of_upstream(idle: MemberLoad, member: Member) -> MemberLoad:
    most = member.policy.most_requests
    return replace(
        idle,
        running=len(member.attempts),
        capacity=None if math.isinf(most) else int(most),
        output_tokens_per_second=member.throughput.per_second,
    )


def _added(one: MemberLoad, other: MemberLoad) -> MemberLoad:
    return replace(
        one,
        running=one.running + other.running,
        capacity=one.capacity and other.capacity and one.capacity + other.capacity,
        output_tokens_per_second=round(one.output_tokens_per_second + other.output_tokens_per_second, 1),
    )
