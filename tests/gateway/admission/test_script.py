"""What the script costs Redis, and the parts of its state that small batches do not reach."""

import random
import uuid

import pytest
import redis
from msgspec.structs import replace

from harness.programs import running_redis
from saltgate.billing.core.amounts import Amount
from saltgate.gateway.admission import operations as op
from saltgate.gateway.admission import script
from saltgate.gateway.admission.memory import MemoryStore
from saltgate.gateway.admission.operations import Cap, Hold, Quota, from_digits, to_digits

START_MS = 1_800_000_000_000
ONE = to_digits(Amount(1))


class Store:
    def __init__(self, url):
        self.redis, self.keys, self.serials = redis.Redis.from_url(url), [uuid.uuid4().hex for _ in "ab"], {}
        self.script, self.now_ms = self.redis.register_script(script.SCRIPT), START_MS

    def batch(self, *operations, worker="one"):
        self.serials[worker] = serial = self.serials.get(worker, 0) + 1
        join = op.Join([], [], []) if serial == 1 else None
        return op.OperationBatch(worker, serial - 1, serial, self.now_ms, list(operations), join)

    def apply(self, batch):
        return script.decode(self.script(self.keys, [script.encode(batch)]))

    def send(self, *operations, worker="one"):
        return self.apply(self.batch(*operations, worker=worker))

    def cost(self, *operations):
        """The commands that a batch runs, and the size of the fields that it changes."""
        before = self.redis.hgetall(self.keys[0]).items()
        self.redis.config_resetstat()
        self.send(*operations)
        counts = self.redis.info("commandstats")
        commands = sum(one["calls"] for name, one in counts.items() if "config" not in name)
        return commands, sum(len(value) for _, value in self.redis.hgetall(self.keys[0]).items() - before)


def limited(name):
    return Hold(
        id=name,
        admitted_ms=START_MS,
        amount=ONE,
        caps=[Cap(f"cap{index}", to_digits(Amount(1000))) for index in range(3)],
        slots=[Quota(f"slot{index}", 1000) for index in range(3)],
        request_rates=[Quota(f"requests{index}", 1000) for index in range(2)],
        tokens=10,
        token_rates=[Quota(f"tokens{index}", 1000) for index in range(2)],
    )


@pytest.mark.usefixtures("redis_url")
def test_a_batch_costs_the_same_with_many_workers_and_full_windows():
    with running_redis() as server:
        costs = []
        for workers, seconds in ((1, 1), (240, 60)):
            store = Store(server.url)
            for worker in ("one", *map(str, range(1, workers))):
                store.send(worker=worker)
            rates = limited("").request_rates + limited("").token_rates
            store.send(*(op.AddToRate(r.name, 1, START_MS - 1000 * s) for r in rates for s in range(seconds)))
            costs.append([store.cost(), store.cost(op.Admit(limited("a"), 1)), store.cost(op.Release("a"))])
    assert costs[0] == costs[1]
    assert [commands for commands, _ in costs[0]] == [3, 8, 8]


def test_an_error_halfway_through_a_batch_changes_nothing(redis_url):
    (store := Store(redis_url)).send(op.Admit(limited("a"), 1))
    store.redis.hset(store.keys[0], "damaged", "x")
    before = store.redis.hgetall(store.keys[0])
    with pytest.raises(redis.ResponseError):
        store.send(op.Release("a"), op.Admit(limited("b"), 1), op.AddToRate("damaged", 1, START_MS))
    assert store.redis.hgetall(store.keys[0]) == before


def test_more_totals_than_one_command_takes_are_raised_and_forgotten(redis_url):
    store, totals = Store(redis_url), {f"cap{number}": to_digits(Amount(number)) for number in range(9000)}
    store.send(op.RaiseTotals(dict.fromkeys(totals, ONE)))
    store.send(op.RaiseTotals({"cap1500": ONE}), op.RaiseTotals(totals))
    probe = Hold(id="probe", admitted_ms=START_MS, caps=[Cap(name, ONE) for name in totals])
    assert store.send(op.Admit(probe, 0)).verdicts[0].committed == [ONE, *[*totals.values()][1:]]
    store.send(op.ForgetTotals(list(totals)))
    assert not any(name.startswith(b"cap") for name in store.redis.hkeys(store.keys[0]))


@pytest.mark.parametrize("text", ["0", "1e-30", "0.000000001", "999999999999999.999999999999999999", "1e25"])
def test_digits_are_exact_and_compare_as_amounts(text):
    amount = Amount(text)
    assert from_digits(to_digits(amount)) == amount
    assert to_digits(amount) < to_digits(amount + Amount("1e-30"))


async def test_the_twins_agree_on_busy_windows_with_late_counts_debts_and_clocks_that_differ(redis_url):
    store, twin, chance, now_ms, waits = Store(redis_url), MemoryStore(), random.Random(0), START_MS, set()
    for _ in range(1500):
        now_ms += chance.choices([100, 900, 20_000, 200_000], [200, 200, 2, 1])[0]
        store.now_ms = now_ms - chance.choice([0, 0, 1200])
        at_ms = store.now_ms - chance.choice([0, 0, 0, 700, chance.randrange(70_000)])
        count = chance.choices([0, 1, 30, 5000], [20, 200, 100, 1])[0]
        hold = Hold(id="a", admitted_ms=at_ms, tokens=5, token_rates=[Quota("rate", 2000)])
        batch = store.batch(
            op.AddToRate("rate", count, at_ms, chance.choice([None, 2000])),
            op.Admit(hold, chance.randrange(2000)),
            op.AmendTokens(replace(hold, tokens=chance.choice([0, 300, 70_000]))),
            *[op.Release("a")] * (chance.random() < 0.8),
        )
        outcome = store.apply(batch)
        assert outcome == await twin.apply(batch)
        waits.add(outcome.verdicts[0].tokens[0].wait_ms // 1000)
    assert waits > set(range(61))  # every second of the window, and later minutes
