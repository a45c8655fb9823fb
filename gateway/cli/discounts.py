from typing import Any

import click

from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.operations.pricing import give_discount
from saltgate.billing.prices import discounts as service
from saltgate.billing.prices.repository import all_discounts
from saltgate.billing.prices.schemas import Discount, NewDiscount, NewEnd
from saltgate.gateway.cli.jobs import database_job, database_report
from saltgate.gateway.cli.options import api_time
from saltgate.gateway.validation import validated

_TIME = "Or a date, in the billing time zone."


@click.group()
def discounts() -> None:
    """Manage tenants' discounts off the list prices."""


@discounts.command("create")
@click.argument("tenant")
@click.argument("percent")
@click.option("--model", help="Only this model. It beats a discount on all.  [default: all models]")
@click.option("--effective-from", metavar="TIME", help=f"{_TIME}  [default: now]")
@click.option("--effective-until", metavar="TIME", help="[default: until the next discount]")
@database_job
async def create_discount(tx: Transaction, **fields: Any) -> Discount:
    """Give TENANT, an id or a name, PERCENT off whichever list price is in force."""
    times = {name: await api_time(tx, name, fields[name]) for name in ("effective_from", "effective_until")}
    return await give_discount(tx, validated(NewDiscount, fields | times))


@discounts.command("list")
@click.option("--tenant", help="Only this tenant's: an id or a name.")
@database_report
async def list_discounts(tx: Transaction, tenant_id: str | None) -> list[Discount]:
    """List past, present and future discounts."""
    return await all_discounts(tx, tenant_id)


@discounts.command("end")
@click.argument("discount_id")
@click.option("--at", metavar="TIME", help=f"{_TIME}  [default: now]")
@database_job
async def end_discount(tx: Transaction, discount_id: str, at: str | None) -> Discount:
    """End a discount, or move its end."""
    return await service.end_discount(
        tx, discount_id, validated(NewEnd, {"at": await api_time(tx, "at", at)})
    )


@discounts.command("cancel-end")
@click.argument("discount_id")
@database_job
async def cancel_discount_end(tx: Transaction, discount_id: str) -> Discount:
    """Cancel an end that has not come yet."""
    return await service.cancel_discount_end(tx, discount_id)


@discounts.command("withdraw")
@click.argument("discount_id")
@database_job
async def withdraw_discount(tx: Transaction, discount_id: str) -> Discount:
    """Withdraw a discount that has not started."""
    return await service.withdraw_discount(tx, discount_id)
