"""Costs, margins, warnings and break-even, against figures that are worked out in the tests' comments."""

import random
from datetime import timedelta
from itertools import combinations

import msgspec
import pytest
from msgspec.structs import replace

from saltgate.billing.accounts.audit import AuditEvent, audit_events
from saltgate.billing.core.amounts import Amount, decode_amount
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.costs.break_even import WhatIf, break_even_report
from saltgate.billing.costs.exchange import Exchange
from saltgate.billing.costs.margins import margin_report
from saltgate.billing.costs.query import MarginQuery
from saltgate.billing.costs.repository import all_costs
from saltgate.billing.costs.service import create_cost, end_cost, withdraw_cost
from saltgate.billing.costs.warnings import warnings_for_prices
from saltgate.billing.exports import focus
from saltgate.billing.metering.pruning import prune_records
from saltgate.billing.models.schemas import ModelDefinition
from saltgate.billing.models.service import record_fixed_models
from saltgate.billing.models.upstreams import UpstreamConfig

M, MINUTE = 10**6, timedelta(minutes=1)
RENTED = {"input": "0.5", "output": "2", "cache_read": "0.05"}
MODEL = ModelDefinition("m", "weights", upstreams=[UpstreamConfig("http://127.0.0.1/v1", name="rented")])


class Shop:
    """The model "m", with an engine and an upstream, at the usual price. Times are minutes after noon."""

    def __init__(self, books, price, tenants):
        self.books, self.price, (self.a, self.b), self.noon = books, price, tenants, books.now

    def at(self, minutes):
        return self.noon + minutes * MINUTE

    async def cost(self, member, start=0, **body):
        return await self.books.send(
            create_cost, model="m", member=member, effective_from=self.at(start), **body
        )

    async def use(self, caller, member, minutes=0, price=None, **counts):
        record = self.books.record(caller, price or self.price, self.at(minutes), **counts)
        await self.books.post(replace(record, member=member))

    async def report(self, *group_by, start=0, end=120, **query):
        query = MarginQuery(start=self.at(start), end=self.at(end), group_by=group_by, **query)
        return await self.books.do(margin_report, query)

    async def break_even(self, **what_if):
        query = MarginQuery(start=self.at(-600), end=self.at(120))
        asked = msgspec.convert({"model": "m"} | what_if, WhatIf, dec_hook=decode_amount) if what_if else None
        return (await self.books.do(break_even_report, query, asked)).data


@pytest.fixture
async def shop(books):
    await books.do(record_fixed_models, {"m": MODEL})
    shop = Shop(books, await books.price(), [await books.caller(), await books.caller()])
    books.advance(hours=2)
    return shop


@pytest.fixture
async def busy(shop):
    await shop.use(shop.a, "engine", 1, uncached=M, cache_read=10 * M)  # 1 + 1
    await shop.use(shop.b, "engine", 14, output=2 * M)  # 10
    await shop.use(shop.a, "engine", 30, output=M)  # 5
    await shop.use(shop.b, "rented", 30, uncached=2 * M, output=M)  # 2 + 5, at a cost of 1 + 2
    await shop.cost("engine", per_hour="2")
    await shop.cost("rented", per_million=RENTED)
    return shop


def figures(rows, *names):
    fields = (*names, "revenue", "cost", "margin")
    return [
        tuple(None if (one := getattr(row, name)) is None else str(one) for name in fields) for row in rows
    ]


def kinds(report):
    return [(one.kind, one.member) for one in report.warnings]


async def test_margins_by_model_member_and_tenant_outlast_pruning(busy, books, tmp_path):
    for _ in range(2):
        # Two hours cost 4. Six of their eight quarters are idle.
        report = await busy.report("model")
        assert figures(report.data, "model", "idle_hours", "idle_cost", "margin_percent") == [
            ("m", "1.5", "3", "70.83", "24", "7", "17")
        ]
        by_member = (await busy.report("model", "member")).data
        assert figures(by_member, "member") == [("engine", "17", "4", "13"), ("rented", "7", "3", "4")]
        # The first quarter's 0.5 is shared 1 to 2, since reads do not count. The third is all a's.
        assert figures((await busy.report("tenant_id")).data, "tenant_id") == [
            (busy.b.tenant.id, "17", "3.333333334", "13.666666666"),
            (busy.a.tenant.id, "7", "0.666666666", "6.333333334"),
            (None, "0", "3", "-3"),
        ]
        only_a = await busy.report(tenant_id=busy.a.tenant.id)
        assert figures(only_a.totals) == [("7", "0.666666666", "6.333333334")]
        books.advance(days=3)
        await prune_records(books.database, timedelta(days=1), tmp_path)
        await books.assert_reconciled()


async def test_totals_are_the_same_under_every_grouping_and_over_split_ranges(shop, books):
    chance, callers = random.Random(0), [shop.a, shop.b, await books.caller()]
    for _ in range(25):
        counts = {name: chance.randrange(5000) for name in ("uncached", "cache_read", "output")}
        await shop.use(
            chance.choice(callers), chance.choice(MODEL.member_names), chance.randrange(90), **counts
        )
    await shop.cost("engine", per_hour="0.777777777777777777")
    await shop.cost("engine", 45, per_million=RENTED)
    await shop.cost("rented", per_million=RENTED)
    await shop.cost("rented", 30, per_hour="1.01")
    [total] = (await shop.report()).totals
    for size in (1, 2, 3):
        for group_by in combinations(("model", "member", "tenant_id"), size):
            rows = (await shop.report(*group_by)).data
            for name in ("revenue", "cost", "margin", "idle_cost"):
                assert Amount.sum(getattr(row, name) for row in rows) == getattr(total, name)
    assert total.revenue == (await books.report()).totals.cost
    parts = [(await shop.report(start=start, end=start + 15)).totals[0] for start in range(0, 120, 15)]
    assert Amount.sum(one.cost for one in parts) == total.cost
    engine = next(row for row in (await shop.report("member", end=45)).data if row.member == "engine")
    assert engine.cost == Amount("0.58333333333333333275")  # three quarters of the hourly cost


async def test_a_margin_without_a_cost_is_unknown(shop):
    await shop.use(shop.a, None, output=M)
    await shop.use(shop.a, "rented", 0, output=2 * M)
    await shop.use(shop.a, "rented", 60, output=3 * M)
    await shop.cost("rented", 60, per_million=RENTED)
    report = await shop.report("member")
    assert figures(report.data, "member") == [
        ("rented", "15", "6", "9"),
        ("rented", "10", None, None),
        (None, "5", None, None),
    ]
    assert figures(report.totals) == [("15", "6", "9"), ("15", None, None)]
    assert kinds(report) == [("no_cost", "engine")]


async def test_currencies_are_converted_only_at_a_rate_that_is_given(shop, books):
    await shop.use(await books.caller("EUR"), "rented", price=await books.price(currency="EUR"), output=M)
    await shop.use(shop.a, "rented", output=M)
    await shop.cost("rented", per_million=RENTED)
    report = await shop.report()
    assert figures(report.totals, "currency", "cost_currency") == [
        ("USD", "USD", "5", "2", "3"),
        ("EUR", "USD", "5", "2", None),
    ]
    assert ("other_currency", "rented") in kinds(report)
    report = await shop.report(exchange=Exchange.parse(["eur:usd:1.1"]))
    assert (figures(report.totals), report.exchange) == ([("10.5", "4", "6.5")], ["EUR:USD:1.1"])
    assert kinds(report) == [("no_cost", "engine")]
    report = await shop.report(exchange=Exchange.parse(["USD:EUR:0.5"]))
    assert figures(report.totals, "currency") == [("EUR", "7.5", "2", "5.5")]


@pytest.mark.parametrize("text", ["EUR", "EUR:USD:0", "EUR:XYZ:1", "EUR:EUR:1", "EUR:USD:1,USD:JPY:150"])
def test_a_bad_exchange_rate_is_refused(text):
    with pytest.raises(InvalidInputError, match="'exchange'"):
        Exchange.parse([text])


async def test_a_cost_is_replaced_corrected_ended_and_withdrawn(shop, books):
    async def spent():
        return str((await shop.report(end=10_000)).totals[0].cost)  # up to 14:15, and no further

    first = await shop.cost("engine", 7, per_hour="4")
    assert (first.effective_from, await spent()) == (shop.noon, "9")
    second = await shop.cost("engine", 60, per_hour="80")
    corrected = await shop.cost("engine", 60, per_hour="8")
    assert await spent() == "14"  # 4 + 1.25 * 8
    ended = await books.send(end_cost, corrected.id, at=shop.at(80))
    assert (ended.effective_until, await spent()) == (shop.at(90), "8")  # the first does not come back
    assert await books.send(end_cost, corrected.id) == ended
    assert [one.status for one in await books.do(all_costs)] == ["ended", "replaced", "replaced"]
    with pytest.raises(ConflictError, match="took over at 2027-01-15 13:00"):
        await books.send(end_cost, first.id)
    for one in (second, corrected, corrected):
        await books.do(withdraw_cost, one.id)
    assert await spent() == "9"
    actions = [one.action for one in await books.all(audit_events, AuditEvent) if one.action[:5] == "cost."]
    assert actions == [*["cost.create"] * 3, "cost.end", *["cost.withdraw"] * 2]


async def test_a_bad_cost_is_refused_with_its_field(shop, books):
    await shop.cost("engine", per_hour="1")
    for param, change in {
        "per_hour": {"per_million": RENTED},
        "model": {"model": "other"},
        "member": {"member": None},
        "currency": {"currency": "dollars"},
        "effective_until": {"effective_until": shop.noon},
    }.items():
        with pytest.raises(InvalidInputError) as caught:
            await books.send(create_cost, **{"model": "m", "member": "engine", "per_hour": "1"} | change)
        assert caught.value.param == param
    with pytest.raises(ConflictError, match="leave no cost from 2027-01-15 13:00"):
        await shop.cost("engine", 30, per_hour="2", effective_until=shop.at(60))
    with pytest.raises(msgspec.ValidationError, match="at most 100"):
        await shop.cost("rented", per_million=RENTED | {"tier_multipliers": {"flex": "101"}})


async def test_a_removed_member_costs_until_its_cost_is_ended(shop, books):
    await shop.use(shop.a, "rented", output=M)
    await books.do(record_fixed_models, {"m": replace(MODEL, upstreams=[])})
    with pytest.raises(InvalidInputError, match="'effective_until' is needed"):
        await shop.cost("rented", per_hour="1")
    await shop.cost("rented", per_hour="1", effective_until=shop.at(60))
    cost = await shop.cost(None, per_hour="3")
    await books.do(record_fixed_models, {})
    report = await shop.report()
    assert (figures(report.totals), kinds(report)) == (
        [("5", "7", "-2")],
        [("loss", "engine"), ("member_gone", "engine")],
    )
    await books.send(end_cost, cost.id, at=shop.at(60))
    report = await shop.report()
    assert (figures(report.totals), kinds(report)) == ([("5", "4", "1")], [])


async def test_prices_below_cost_are_found_in_every_class_tier_and_time(shop, books):
    async def below():
        warnings = (one for one in (await shop.report()).warnings if one.kind == "below_cost")
        return {
            one.price_id: [(rate.tier, rate.meter, str(rate.price), str(rate.cost)) for rate in one.rates]
            for one in warnings
        }

    await shop.cost("rented", per_million=RENTED)
    assert await below() == {}  # half of the price is just the cost
    await shop.cost("rented", per_million=RENTED | {"output": "3", "tier_multipliers": {"flex": "0.5"}})
    assert await below() == {shop.price.id: [("batch", "output", "2.5", "3")]}
    no_discounts = {"flex": None, "batch": None}
    await books.price(tier_multipliers=no_discounts)
    terms = {"tenant_id": shop.a.tenant.id, "effective_from": shop.at(600), "tier_multipliers": no_discounts}
    own = await books.price({"cache_read": "0.04"}, **terms)
    assert await below() == {own.id: [("default", "cache_read", "0.04", "0.05")]}
    assert [one.message for one in await books.do(warnings_for_prices, [own])] == [
        "The price for Acme of m is below the cost of rented from 2027-01-15 22:00 UTC: "
        "cache read sells for 0.04 and costs 0.05, in USD a million."
    ]
    await shop.cost("rented", 600, per_million=RENTED | {"cache_read": "0"})
    assert await below() == {}


async def test_break_even_is_at_the_real_mix(busy):
    # 3M input, 10M reads and 4M output would cost 1.5 + 0.5 + 8 = 10 by the token, and earned 24.
    [model] = await busy.break_even()
    [engine] = model.machines
    assert (model.mix.count, model.tokens_per_hour, engine.tokens_per_hour) == (17 * M, 8_500_000, 7 * M)
    assert engine.profitable_tokens_per_hour == 1_416_667  # 2 / 24 * 17M
    [rented] = engine.against
    assert msgspec.structs.astuple(rented) == ("rented", "USD", Amount("0.588235"), 3_400_000, "per_hour")


async def test_break_even_as_a_what_if(busy):
    [model] = await busy.break_even(per_hour="6", per_million={"input": "0", "output": "0"})
    assert [
        (machine.member, one.member, one.break_even_tokens_per_hour, one.cheaper_now)
        for machine in model.machines
        for one in machine.against
    ] == [
        ("engine", "rented", 3_400_000, "per_hour"),
        ("engine", None, None, "per_million"),
        (None, "rented", 10_200_000, "per_million"),
        (None, None, None, "per_million"),
    ]
    [model] = await busy.break_even(per_hour="1", currency="EUR", mix={"input": 800, "output": 200})
    assert [one.against[0].break_even_tokens_per_hour for one in model.machines] == [
        2_500_000,
        None,
    ]  # 2 / 0.8


async def test_without_traffic_there_is_no_mix_to_compare_at(shop):
    assert await shop.break_even() == []
    with pytest.raises(InvalidInputError, match="'per_hour' is needed"):
        await shop.break_even(per_million=RENTED)
    [model] = await shop.break_even(per_hour="1", per_million=RENTED)
    assert msgspec.structs.astuple(model.machines[0].against[0]) == (None, "USD", None, None, None)


@pytest.mark.parametrize("batch", [4, 8, 4000])
async def test_tenants_exports_and_invoices_are_not_split_by_member(shop, books, monkeypatch, batch):
    monkeypatch.setattr(focus, "BATCH", batch)
    for member in ("engine", "rented", None):
        await shop.use(shop.a, member, uncached=M, output=M)
    rows = await books.export("usage", "focus")
    assert [(row["x_TokenClass"], row["BilledCost"]) for row in rows] == [
        ("output", "15.0"),
        ("uncached", "3.0"),
    ]
    assert [(row.requests, str(row.cost)) for row in (await books.report(bucket="15m")).data] == [(3, "18")]
    assert [str(line.amount) for line in (await books.invoice(shop.a)).lines] == ["3", "15"]
    await books.assert_reconciled()


async def test_withdrawing_a_correction_warns_that_the_first_cost_is_back(shop, books):
    await shop.cost("engine", per_hour="20")
    correction = await shop.cost("engine", per_hour="2")
    async with books.database.write() as tx:
        await withdraw_cost(tx, correction.id)
    assert [one.message for one in tx.warnings] == [
        "The cost that it corrected, 20.00 USD an hour, applies again unless you withdraw it too."
    ]
