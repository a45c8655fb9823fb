from functools import partial

import click

from saltgate.billing.accounts import plans as service
from saltgate.billing.accounts.plans import NewPlan, Plan, PlanChange
from saltgate.billing.core.store.transaction import Transaction
from saltgate.gateway.cli.jobs import database_job, database_report, every_page
from saltgate.gateway.cli.options import from_options, tenant_limit_options


@click.group()
def plans() -> None:
    """Manage plans. PLAN is an id or a name; `tenants update --plan` puts a tenant on one."""


@plans.command("create")
@click.argument("name")
@click.option("--currency", help="An ISO 4217 code.  [default: USD]")
@click.option("--monthly-fee", metavar="AMOUNT", help="Prorated, like the other amounts.")
@click.option("--included-credit", metavar="AMOUNT", help="Usage that the fee pays for, each month.")
@click.option("--discount-percent", metavar="PERCENT", help="Off the usage beyond that.")
@click.option("--minimum-spend", metavar="AMOUNT", help="For a month, with the fees.")
@click.option("--reserved-tokens-per-minute", metavar="N", help="They go first, and cost nothing more.")
@click.option("--reservation-fee", metavar="AMOUNT", help="For those, each month.")
@tenant_limit_options
@database_job
async def create_plan(tx: Transaction, **options: str | None) -> Plan:
    """Add a plan. Its limits are its tenants' defaults."""
    return await service.create_plan(tx, from_options(NewPlan, options))


@plans.command("update")
@click.argument("plan")
@click.option("--name", help="A new name.")
@click.option("--archived/--not-archived", default=None, help="No tenant can join an archived plan.")
@tenant_limit_options
@database_job
async def update_plan(tx: Transaction, plan: str, archived: bool | None, **options: str | None) -> Plan:
    """Change a plan's name or limits. Its money never changes."""
    change = from_options(PlanChange, options, archived=archived)
    return await service.update_plan(tx, await service.plan_id_of(tx, plan), change)


@plans.command("list")
@database_report
async def list_plans(tx: Transaction) -> list[Plan]:
    """List the plans."""
    return await every_page(partial(service.list_plans, tx))
