import pytest
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError

from saltgate.billing.operations.reconcile import Reconciliation, _Checker, reconcile


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ("SELECT 1", []),
        (
            "DELETE FROM usage_records",
            ["rollup", "rollup", "ledger charges 5", "spent is 5", "2027-01", "2027-01"],
        ),
        (
            "UPDATE usage_rollups SET quantity = 7 WHERE meter = 'output'",
            ["output is 7, but its records come to 1000000"],
        ),
        (
            "UPDATE usage_rollups SET billing_epoch = 1 WHERE meter = 'request'",
            ["request is 1", "request is 0"],
        ),
        ("UPDATE tenants SET balance = '1'", ["balance is 1, but its ledger comes to -5"]),
        ("UPDATE monthly_spending SET spent = '4' WHERE owner_id LIKE 'key%'", ["in 2027-01 is 4"]),
        (
            """UPDATE prices SET per_million = '{"input": "1", "output": "6", "cache_read": "1"}'""",
            ["its price cost 6"],
        ),
    ],
    ids=range(7),
)
async def test_each_difference_is_named(books, use, damage, named):
    await books.post(use(output=10**6))
    await books.do(lambda tx: tx.connection.execute(text(damage)))
    differences = (await reconcile(books.database)).differences
    assert len(differences) == len(named), differences
    assert all(words in difference for words, difference in zip(named, differences, strict=True)), differences


async def test_usage_that_arrives_meanwhile_is_no_difference(books, use, monkeypatch):
    check_ledger = _Checker._check_ledger

    async def post_first(*arguments):
        await books.post(use(output=1))
        await check_ledger(*arguments)

    monkeypatch.setattr(_Checker, "_check_ledger", post_first)
    await books.post(use(output=1))
    for records in (1, 2):
        assert await reconcile(books.database) == Reconciliation(tenants=1, records=records)


@pytest.mark.parametrize("statement", ["UPDATE audit_events SET actor = 'x'", "DELETE FROM audit_events"])
async def test_the_database_itself_refuses_to_rewrite_the_audit_log(books, use, statement):
    with pytest.raises(IntegrityError, match="append-only"):
        await books.do(lambda tx: tx.connection.execute(text(statement)))
