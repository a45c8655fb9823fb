"""Random tenants, prefixes, markers, clock jumps and faults, through the request path, against a model."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import pytest

from saltgate.billing.accounts.limits import TenantLimits
from saltgate.billing.caching.repository import purge_cache
from saltgate.billing.core.clock import milliseconds
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.metering.repository import get_record
from saltgate.engine.messages import LeaseRoom, Occupancy
from saltgate.gateway.errors import ApiError
from saltgate.gateway.leases.charge import CacheCharge
from tests.support.backends import LeasingBackend, begin
from tests.support.lease_model import BLOCK, Ask, Model, SnapshotEngine, SnapshotModel, snapshots_in
from tests.support.sweeps import databases_in_turn

POOL, SHARE = 160, 0.5
SNAPSHOT, SNAPSHOT_POOL = 8, 480
MODELS = ("m", "other")
TTLS = {10: "10s", 60: "1m", 300: "5m"}


class Simulation:
    QUOTAS, TOGETHER, LOSSES = (None, 48, 120, None), 8, 1

    def __init__(self, cluster, backends, seed, billed_parts):
        self.cluster, self.books, self.backends = cluster, cluster.books, backends
        self.random, self.billed_parts = random.Random(seed), billed_parts
        self.model, self.seen = Model(POOL, SHARE), Counter()
        self.callers, self.terms, self.purges = [], {}, Counter()
        self.texts = [self.letters(48) for _ in range(2)]

    @property
    def now_ms(self):
        return milliseconds(self.books.now)

    def letters(self, count):
        return "".join(self.random.choices("ab", k=count))

    async def run(self, steps):
        for quota in self.QUOTAS:
            self.callers.append(caller := await self.cluster.caller(limits=TenantLimits(cache_tokens=quota)))
            self.model.quotas[caller.tenant.id] = quota
        await self.change_prices()
        moves = {
            self.alone: 60,
            self.together: self.TOGETHER,
            self.jump: 16,
            self.change_prices: 2,
            self.purge: 1,
            self.lose: self.LOSSES,
        }
        for move in self.random.choices(list(moves), list(moves.values()), k=steps):
            await move()
        return self.seen

    async def change_prices(self):
        self.books.advance(milliseconds=1)
        for model in MODELS:
            on_sale = self.random.sample(list(TTLS), self.random.choice([2, 3, 3]))
            implicit_ttl, least = self.random.choice([None, *on_sale]), self.random.choice([0, 6, 12])
            rates = {"cache_write": {TTLS[ttl]: "2" for ttl in on_sale}}
            await self.books.price(
                rates, model=model, implicit_ttl=TTLS.get(implicit_ttl), min_cache_tokens=least
            )
            self.terms[model] = {"on_sale": on_sale, "implicit_ttl": implicit_ttl, "least": least}
        await self.cluster.refresh()

    async def jump(self):
        """Often to the very tick at which a lease ends, or to the one before."""
        ends = [
            end - self.now_ms
            for own in self.model.leases.values()
            for end in own.values()
            if end > self.now_ms
        ]
        edge = self.random.choice(sorted(ends)[:20] or [1]) - self.random.choice([0, 1])
        jump_ms = self.random.choices([edge, 1, 4000, 45_000, 4_000_000], [16, 2, 8, 3, 1])[0]
        self.books.advance(milliseconds=jump_ms)

    async def purge(self):
        tenant_id = self.random.choice(self.callers).tenant.id
        await self.books.do(purge_cache, tenant_id)
        await self.cluster.refresh()
        await self.cluster.workers[0].leasing.pass_on_purges()
        self.model.purge(tenant_id)
        self.purges[tenant_id] += 1

    async def lose(self):
        if self.cluster.redis and self.random.random() < 0.7:
            self.cluster.redis.run("FLUSHALL")
            await self.cluster.recover()
        else:
            await self.cluster.restart()
        self.seen["rebuilt"] += 1

    async def alone(self):
        if sent := await self.send(self.random.choice(self.callers), self.random.choice(("m", "m", "other"))):
            assert self.look_up(*sent)
            await self.carry_out(*sent)

    async def together(self):
        """A second request arrives while the first has not ended its prefill."""
        caller = self.random.choice(self.callers)
        if not (first := await self.send(caller, "m")):
            return
        assert self.look_up(*first)
        await self.backends["m"].job_of(first[1])
        second = await self.send(caller, "m")
        if waits := second and not self.look_up(*second):
            await asyncio.sleep(0.03)
            assert not self.backends["m"].has_job(second[1])
            self.seen["waited"] += 1
        elif second:
            await self.carry_out(*second)
        await self.carry_out(*first, before_others=lambda: not waits or self.look_up(*second))
        if waits:
            await self.carry_out(*second)

    def look_up(self, ask, reply):
        """Every other time the engine has published too much room, and refuses what does not fit."""
        backend, pool, leased = self.backends[ask.model], self.model.pool, self.model.leased(self.now_ms)
        taken = sum(tokens for (_, model), tokens in leased.items() if model == ask.model)
        self.seen["looked up"] += 1
        backend.occupancy = Occupancy(
            room=LeaseRoom(pool, taken, pool - taken * (self.seen["looked up"] % 2))
        )

        def has_room_for(job):
            accepted = max((offset for offset, _, _ in ask.breakpoints), default=0)
            fits = job.request_id != reply.id or all(one.stop <= accepted for one in job.retention.new)
            self.seen["no room"] += not fits
            return fits

        backend.has_room_for = has_room_for
        return self.model.look_up(ask, self.now_ms)

    def beginning(self):
        return self.random.choice(self.texts[:2] + self.texts[-4:])[: self.random.randint(1, 60)]

    async def send(self, caller, model):
        text = self.beginning()
        if self.random.random() < 0.3:
            self.texts.append(text := text + self.letters(self.random.randint(1, 16)))
        count, terms = self.random.choice([0, 0, 1, 1, 1, 2, 3, 4, 5]), self.terms[model]
        ttls = sorted(self.random.choices(terms["on_sale"], k=count), reverse=True)
        if self.random.random() < 0.05:
            ttls = self.random.choices(list(TTLS), k=count)
        markers = list(zip(sorted(self.random.choices(range(len(text) + 1), k=count)), ttls, strict=True))
        salt, implicit, tenant_id = (
            self.random.choice(["", "", "", "x"]),
            self.random.random() < 0.7,
            caller.tenant.id,
        )
        space = salt, self.purges[tenant_id]
        ask = Ask(tenant_id, model, space, text.encode(), markers, implicit, self.now_ms, **terms)
        worker, named = self.random.choice(self.cluster.workers), [(at, TTLS[ttl]) for at, ttl in markers]
        sending = begin(worker, caller, text, named, model, salt=salt, implicit=implicit)
        if self.model.is_valid(ask):
            return ask, await sending
        with pytest.raises((InvalidInputError, ApiError), match=r"TTL|breakpoints"):
            await sending
        self.seen["refused"] += 1
        return None

    async def carry_out(self, ask, reply, before_others=lambda: True):
        job = await self.backends[ask.model].job_of(reply)
        reused = self.reused(ask, job)
        fate = self.random.choices(["ends", "left in queue", "left in prefill", "fails"], [17, 1, 1, 1])[0]
        expected = []
        if fate in ("ends", "left in prefill"):
            job.start(reused)
            self.start(ask, job)
        if fate == "ends":
            self.books.advance(milliseconds=self.random.choice([0, 0, 300]))
            job.finish()
            self.end_prefill(ask, job)
            expected = self.model.classes(ask, reused)
        elif fate == "left in prefill":
            job.abort(computed := self.random.randrange(len(ask.tokens) - reused))
            expected = self.model.classes(ask, reused, reused + computed)
        else:
            job.fail() if fate == "fails" else job.abort()
        self.model.leave(ask)
        assert before_others()
        await self.compare(ask, reply, expected, job)
        self.seen.update([fate, *set(expected)], declined=ask.declined)

    def reused(self, ask, job):
        return self.random.randint(0, (len(ask.tokens) - 1) // BLOCK) * BLOCK

    def start(self, ask, job):
        self.model.start(ask)

    def end_prefill(self, ask, job):
        self.model.end_prefill(ask, self.now_ms)

    async def compare(self, ask, reply, expected, job):
        with suppress(ApiError):
            miss = (await reply.collect())[1].record.cache.miss
            assert ask.declined == (miss is not None and miss.reason == "declined")
            self.seen[miss and miss.reason] += 1
        billed = [
            {"cache_read": "read", "uncached": "uncached"}.get(part.token_class) or part.breakpoint.seconds
            for part in (self.billed_parts[reply.id] if job.has_started else [])
            for _ in range(part.start, part.stop)
        ]
        assert billed == expected, ask
        tokens = (await self.books.do(get_record, reply.id)).tokens
        recorded = Counter(read=tokens.cache_read, uncached=tokens.uncached, **tokens.cache_write)
        assert +recorded == Counter(TTLS.get(one, one) for one in expected)
        for worker in self.cluster.workers:
            await worker._shards.links[0].flush()
        if not self.model.pending:
            await self.compare_quotas(ask)

    async def compare_quotas(self, ask):
        worker = self.random.choice(self.cluster.workers)
        [caller] = [one for one in self.callers if one.tenant.id == ask.tenant]
        leased = await worker.leasing.store.leased(ask.model, worker.catalog.latest(caller).tenant)
        expected = self.model.leased(self.now_ms)
        assert leased.by_tenant_in_model == expected[ask.tenant, ask.model]


class SnapshotSimulation(Simulation):
    """The engine reuses only what it was told to keep. A read takes more luck, so there are fewer texts."""

    QUOTAS, TOGETHER, LOSSES = (None, 400), 30, 2

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.model, self.engine = SnapshotModel(SNAPSHOT_POOL, SHARE, SNAPSHOT), SnapshotEngine()

    def beginning(self):
        text = self.random.choice([self.texts[0], self.texts[0], self.texts[-1]])
        return text[: self.random.choice([self.random.randint(1, 60), 32, 60])]

    def reused(self, ask, job):
        retention, read = job.job.retention, max(filter(ask.is_read, ask.blocks()), default=0)
        assert snapshots_in(retention.renewed) == self.model.renewals(ask).keys()
        assert snapshots_in(retention.new) == self.model.purchases(ask).keys()
        reused = self.engine.resumes_at(ask, retention)
        assert reused >= read
        assert self.billed_parts[job.job.request_id, "charge"].lost_tokens(reused) == 0
        offsets = {offset for offset, _, _ in ask.breakpoints}
        self.seen.update(
            upgraded=bool(ask.snapshots.keys() & self.model.purchases(ask)),
            out_of_reach=max(ask.snapshots, default=0) > reused,
            served_from_deeper=any(ask.is_read(offset) for offset in offsets - ask.snapshots.keys()),
            passed_by=any(end < read for end in ask.snapshots.keys() - self.model.renewals(ask)),
        )
        return reused

    def start(self, ask, job):
        super().start(ask, job)
        self.engine.keep(ask, job.job.retention.renewed)

    def end_prefill(self, ask, job):
        super().end_prefill(ask, job)
        if (retention := job.job.retention).new:
            self.engine.keep(ask, retention.renewed + retention.new, self.now_ms - ask.booked_ms)


@pytest.fixture
def billed_parts(monkeypatch):
    """What each job was last classified as, since a record has only the sums, and its `CacheCharge`."""
    parts, classify = {}, CacheCharge.classify

    def remembering(charge, *, reused, done):
        parts[charge._prompt.terms.request_id] = found = classify(charge, reused=reused, done=done)
        parts[charge._prompt.terms.request_id, "charge"] = charge
        return found

    monkeypatch.setattr(CacheCharge, "classify", remembering)
    return parts


@databases_in_turn
@pytest.mark.parametrize("seed", range(2))
async def test_every_token_has_the_class_that_the_rules_give_it(new_cluster, billed_parts, seed):
    backends = {model: LeasingBackend(BLOCK, POOL) for model in MODELS}
    cluster = await new_cluster(lambda: backends, cache_share=SHARE)
    seen = await Simulation(cluster, backends, seed, billed_parts).run(600)
    hard_cases = [
        "read",
        "uncached",
        *TTLS,
        "declined",
        "no room",
        "waited",
        "refused",
        "rebuilt",
        "left in prefill",
        "fails",
    ]
    assert [
        case for case in (*hard_cases, "expired", "differs", "shorter_ttl", "too_short") if seen[case] < 3
    ] == []


async def test_with_snapshots_too_and_each_read_is_of_what_the_engine_keeps(new_cluster, billed_parts):
    backends = {model: LeasingBackend(BLOCK, SNAPSHOT_POOL, SNAPSHOT) for model in MODELS}
    cluster = await new_cluster(lambda: backends, cache_share=SHARE)
    seen = await SnapshotSimulation(cluster, backends, 2, billed_parts).run(300)
    hard_cases = ["read", *TTLS, "declined", "waited", "rebuilt", "left in prefill", "fails"]
    hard_cases += ["upgraded", "out_of_reach", "served_from_deeper", "passed_by"]
    hard_cases += ["expired", "differs", "shorter_ttl", "no_snapshot"]
    assert [case for case in hard_cases if seen[case] < 3] == []
