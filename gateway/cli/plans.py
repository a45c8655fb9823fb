from functools import partial

import click
import msgspec

from saltgate.billing.accounts import plans as service
from saltgate.billing.accounts.discount_bands import parse_band
from saltgate.billing.accounts.plans import NewPlan, Plan, PlanChange
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.amounts import encode_amount
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.plan_corrections import CorrectedPlan, PlanCorrection, correct_plan
from saltgate.gateway.cli.jobs import database_job, database_report, every_page
from saltgate.gateway.cli.options import from_options, tenant_limit_options
from saltgate.gateway.cli.settings import together


def _bands(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> object:
    try:
        bands = [parse_band(text) for text in texts if text != "none"]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return msgspec.to_builtins(bands, enc_hook=encode_amount) if texts else None


_amount_options = together(
    click.option("--monthly-fee", metavar="AMOUNT", help="Prorated, like the other amounts."),
    click.option("--included-credit", metavar="AMOUNT", help="Usage that the fee pays for, each month."),
    click.option("--discount-percent", metavar="PERCENT", help="Off the usage beyond that."),
    click.option(
        "--discount-band",
        "discount_bands",
        metavar="USAGE:PERCENT|none",
        multiple=True,
        callback=_bands,
        help="Another discount from that much of it in a month. Repeat it for more, in rising order.",
    ),
    click.option(
        "--discount-mode",
        metavar="graduated|volume",
        help="Whether a band applies to the usage within it, as at first, or to all.",
    ),
    click.option("--minimum-spend", metavar="AMOUNT", help="For a month, with the fees."),
    click.option("--reserved-tokens-per-minute", metavar="N", help="They go first, and cost nothing more."),
    click.option("--reservation-fee", metavar="AMOUNT", help="For those, each month."),
)


@click.group()
def plans() -> None:
    """Manage plans. PLAN is an id or a name; `tenants update --plan` puts a tenant on one."""


@plans.command("create")
@click.argument("name")
@click.option("--currency", help="An ISO 4217 code.  [default: USD]")
@_amount_options
@tenant_limit_options
@database_job
async def create_plan(tx: Transaction, discount_bands: object, **options: str | None) -> Plan:
    """Add a plan. Its limits are its tenants' defaults."""
    return await service.create_plan(tx, from_options(NewPlan, options, discount_bands=discount_bands))


@plans.command("update")
@click.argument("plan")
@click.option("--name", help="A new name.")
@click.option("--archived/--not-archived", default=None, help="No tenant can join an archived plan.")
@tenant_limit_options
@database_job
async def update_plan(tx: Transaction, plan: str, archived: bool | None, **options: str | None) -> Plan:
    """Change a plan's name or limits. For new amounts, make another plan."""
    change = from_options(PlanChange, options, archived=archived)
    return await service.update_plan(tx, await service.plan_id_of(tx, plan), change)


@plans.command("correct")
@click.argument("plan")
@_amount_options
@click.option("--reason", required=True, help="For the audit log.")
@database_job
async def correct(tx: Transaction, plan: str, discount_bands: object, **options: str | None) -> CorrectedPlan:
    """Correct mistyped amounts, back to the plan's start. Tenants' next invoices have the difference."""
    correction = from_options(PlanCorrection, options, discount_bands=discount_bands)
    return await correct_plan(tx, await service.plan_id_of(tx, plan), correction)


@plans.command("tenants")
@click.argument("plan")
@database_report
async def list_tenants(tx: Transaction, plan: str) -> list[Tenant]:
    """List the tenants that are on a plan."""
    return await every_page(partial(service.tenants_on, tx, await service.plan_id_of(tx, plan)))


@plans.command("list")
@database_report
async def list_plans(tx: Transaction) -> list[Plan]:
    """List the plans."""
    return await every_page(partial(service.list_plans, tx))
