import asyncio

import pytest
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.invoices.settling import credit_tenant
from saltgate.billing.ledger.schemas import NewCredit


async def test_one_token_at_a_thousandth_shows_in_a_balance_of_a_trillion(books):
    caller = await books.caller()
    await books.do(credit_tenant, caller.tenant.id, NewCredit(Amount(10**12), "wire"))
    await books.post(books.record(caller, await books.price({"input": "0.001"}), uncached=1))
    assert await books.balance(caller) == "999999999999.999999999"


async def test_a_reference_is_credited_once(books):
    caller, credit = await books.caller(), NewCredit(Amount("2.5"), "payment 1")
    entries = await asyncio.gather(*(books.do(credit_tenant, caller.tenant.id, credit) for _ in range(5)))
    assert len({entry.id for entry in entries}) == 1
    with pytest.raises(ConflictError, match=r"2\.5"):
        await books.do(credit_tenant, caller.tenant.id, NewCredit(Amount(3), "payment 1"))
    assert await books.balance(caller) == "2.5"


@pytest.mark.parametrize(
    "statement", ["UPDATE ledger_entries SET amount = '9'", "DELETE FROM ledger_entries"]
)
async def test_the_database_itself_refuses_to_rewrite_the_ledger(books, statement):
    await books.do(credit_tenant, (await books.caller()).tenant.id, NewCredit(Amount(1), "payment"))
    with pytest.raises(IntegrityError, match="append-only"):
        await books.do(lambda tx: tx.connection.execute(text(statement)))
