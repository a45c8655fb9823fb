from functools import partial

import click

from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.store.transaction import MAX_PAGE_SIZE, Transaction
from saltgate.billing.metering.end_user_budgets import service, uses
from saltgate.billing.metering.end_user_budgets.schemas import (
    DefaultBudget,
    DefaultBudgetChange,
    EndUserBudget,
    EndUserBudgetUse,
    NewEndUserBudget,
)
from saltgate.gateway.cli.jobs import database_job, database_report, every_page
from saltgate.gateway.validation import validated


def _or_null(text: str) -> str | None:
    return None if text.strip().lower() == "none" else text


@click.group("end-user-budgets")
def end_user_budgets() -> None:
    """Manage the monthly budgets of a tenant's end users. TENANT is an id, a name or an external id."""


@end_user_budgets.command("default")
@click.argument("tenant")
@click.option("--monthly-budget", metavar="AMOUNT|none", help="For each end user without its own.")
@click.option("--allow-no-end-user", metavar="true|false", help="Whether requests that name none are served.")
@database_job
async def default_budget(
    tx: Transaction, tenant_id: str, monthly_budget: str | None, allow_no_end_user: str | None
) -> DefaultBudget:
    """Show the budget for every end user, and change what the options name."""
    given = {"monthly_budget": monthly_budget, "allow_no_end_user": allow_no_end_user}
    if not (body := {name: _or_null(text) for name, text in given.items() if text is not None}):
        return await service.get_default(tx, tenant_id)
    change = validated(DefaultBudgetChange, body, strict=False, keep_nulls=True)
    return await service.update_default(tx, tenant_id, change)


@end_user_budgets.command("set")
@click.argument("tenant")
@click.argument("end_user")
@click.argument("amount")
@database_job
async def set_budget(tx: Transaction, tenant_id: str, end_user: str, amount: str) -> EndUserBudget:
    """Give an end user a monthly budget of its own. An AMOUNT of none is no limit."""
    body = {"end_user": end_user, "monthly_budget": _or_null(amount)}
    new = validated(NewEndUserBudget, body, strict=False, keep_nulls=True)
    return await service.set_budget(tx, tenant_id, new)


@end_user_budgets.command("remove")
@click.argument("tenant")
@click.argument("end_user")
@database_job
async def remove_budget(tx: Transaction, tenant_id: str, end_user: str) -> EndUserBudget:
    """Put an end user back under the default."""
    [use] = await uses.list_spending(tx, tenant_id, end_user, 1)
    if use.budget_id is None:
        raise NotFoundError(f"The end user {end_user!r} has no budget of its own.")
    return await service.remove_budget(tx, tenant_id, use.budget_id)


@end_user_budgets.command("list")
@click.argument("tenant")
@database_report
async def list_budgets(tx: Transaction, tenant_id: str) -> list[EndUserBudgetUse]:
    """List the end users that have budgets of their own."""
    return await every_page(partial(uses.list_own_budgets, tx, tenant_id))


@end_user_budgets.command("spending")
@click.argument("tenant")
@click.argument("end_user", required=False)
@click.option("--limit", type=click.IntRange(1, MAX_PAGE_SIZE), default=100, show_default=True)
@database_report
async def list_spending(
    tx: Transaction, tenant_id: str, end_user: str | None, limit: int
) -> list[EndUserBudgetUse]:
    """Show what an end user has spent in this month and has left, or those who have spent most."""
    return await uses.list_spending(tx, tenant_id, end_user, limit)
