"""The hit rate of conversations on one upstream, and on a pool of three.

Exits 1 if the pool keeps under 90% of one's hit rate, or a member takes half of the requests.
"""

import asyncio
import time
from collections import Counter
from contextlib import ExitStack

import click

from benchmarks import servers
from benchmarks.conversations import Conversations
from benchmarks.members import MockMember

KEPT_TARGET = 0.9
SHARE_TARGET = 0.5
AT_ONCE = 48

# Round robin is the client's taking turns among three models of one member.
_WAYS = {"One member": ["a"], "A pool of three": ["pooled"], "Three, round robin": ["a", "b", "c"]}


def measure(
    gateway: servers.Saltgate, models: list[str], tenant_count: int, count: int
) -> tuple[float, float]:
    """The hit rate, and the busiest member's share. The tenants are new, so nothing of theirs is cached."""
    tenants = dict(gateway.new_tenant() for _ in range(tenant_count))
    time.sleep(1)  # for the other worker to hear of them
    traffic = Conversations([[one] for one in tenants.values()], models, AT_ONCE)
    asyncio.run(traffic.run(count))
    taken = Counter(one["member"] for one in gateway.listed("/requests") if one["tenant_id"] in tenants)
    return traffic.hit_rate(), max(taken.values()) / taken.total()


@click.command(help=__doc__)
@click.option("--conversations", type=click.IntRange(8, 500), default=64, show_default=True)
def main(conversations: int) -> None:
    is_met = True
    with ExitStack() as stack:
        members = [stack.enter_context(MockMember(name)) for name in "abc"]
        gateway = stack.enter_context(servers.two_workers(*(flag for one in members for flag in one.flags)))
        gateway.add_model("pooled", upstreams=[one.upstream for one in members])
        # With one tenant every conversation begins alike, which could draw them all to one member.
        for tenant_count, ways in ((3, list(_WAYS)), (1, list(_WAYS)[:2])):
            hit_rates, shares = {}, {}
            for way in ways:
                hit_rates[way], shares[way] = measure(gateway, _WAYS[way], tenant_count, conversations)
                print(
                    f"Tenants: {tenant_count}  {way:19} hit rate {hit_rates[way]:.1%}, "
                    f"{hit_rates[way] / hit_rates['One member']:.1%} of one member's  "
                    f"busiest takes {shares[way]:.1%}"
                )
            is_met &= hit_rates["A pool of three"] >= KEPT_TARGET * hit_rates["One member"]
            is_met &= shares["A pool of three"] < SHARE_TARGET
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
