"""Which replicas are offered a prompt that has leased blocks to keep. Each is the judge of its own room."""

from collections.abc import Callable, Iterator, Mapping

from saltgate.engine.messages import CopyRule, Retention
from saltgate.gateway.backends.pool.members import Member
from saltgate.gateway.backends.routing.router import CachedPrefix


def offers(
    ready: list[Member],
    retention: Retention,
    cached: Mapping[int, CachedPrefix],
    choose: Callable[[list[Member]], Member],
) -> Iterator[tuple[Member, CopyRule]]:
    """The replicas that may have room, in the order in which to try them until one accepts.

    The router's choice is first. A copy of a lease is only spare until every replica has been asked, since
    the directory knows who was sent a prefix, and not who keeps it.
    """
    leased = max((one.stop for one in retention.renewed), default=0)
    end = max([leased, *(one.stop for one in retention.new)])
    # A lease that the directory has lost, or knows only roughly, may be anywhere.
    assumed = 0 if any(one.tokens >= leased for one in cached.values()) else leased

    def has(member: Member) -> int:
        known = cached.get(member.replica.number)
        return max(assumed, known.tokens if known else 0)

    def may_fit(member: Member) -> bool:
        occupancy, lacking = member.link.occupancy, end - has(member)
        return (
            lacking <= occupancy.room.free if occupancy.takes_writes else lacking <= 0 and not retention.new
        )

    if not (fitting := list(filter(may_fit, ready))):
        return
    first = choose(fitting)
    others = [one for one in fitting if one is not first]
    if leased and others:
        for member in [first, *sorted(others, key=lambda one: (has(one) < leased, one.link.requests))]:
            yield member, "spare"
    for member in [first, *sorted(others, key=lambda one: one.link.occupancy.room.free, reverse=True)]:
        yield member, "required"
