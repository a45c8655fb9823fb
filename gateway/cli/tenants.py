import signal
from functools import partial

import click

from saltgate.billing.accounts import repository
from saltgate.billing.accounts.plans import plan_id_of
from saltgate.billing.accounts.repository import tenant_id_of
from saltgate.billing.accounts.schemas import Billing, NewTenant, Tenant, TenantChange
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.accounts.suspension import set_suspended
from saltgate.billing.content.transcripts.schemas import Transcript
from saltgate.billing.content.transcripts.service import read_transcript
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices import settling
from saltgate.billing.invoices.owed import AmountOwed, amount_owed
from saltgate.billing.invoices.promotions import PromotionBalance, list_promotions
from saltgate.billing.ledger.promotions import NewPromotion, Promotion, add_promotion
from saltgate.billing.ledger.schemas import LedgerEntry, NewCredit, NewWriteOff
from saltgate.billing.metering.attribution.erasure import EndUserErasure
from saltgate.billing.metering.query import parse_time
from saltgate.billing.operations import tenants as service
from saltgate.billing.operations.erasure import Erasure, erase_end_user, erase_tenant
from saltgate.gateway.cli.jobs import cli_actor, database_command, database_job, database_report, every_page
from saltgate.gateway.cli.options import from_options, tenant_limit_options
from saltgate.gateway.cli.settings import choice_of, together
from saltgate.gateway.validation import validated

_terms = together(
    click.option("--billing", type=choice_of(Billing), help="A new tenant is postpaid."),
    click.option("--credit-limit", metavar="AMOUNT|none", help="The most that it may owe."),
    click.option("--plan", "plan_id", metavar="PLAN|none", help="An id or a name."),
    click.option("--low-balance", metavar="AMOUNT|none", help="Raise an alert with this much left."),
    click.option("--legal-name", metavar="TEXT|none", help="On invoices, in place of its name."),
    click.option("--address", metavar="TEXT|none", help="On invoices. \\n starts a new line."),
    click.option("--email", metavar="TEXT|none", help="Where Stripe sends its invoices."),
    click.option("--tax-id", metavar="TEXT|none", help="Such as its VAT number."),
    click.option("--tax-percent", metavar="PERCENT|none", help="Added to its invoices."),
    click.option("--purchase-order", metavar="TEXT|none", help="Printed on its invoices."),
    click.option("--external-id", metavar="TEXT|none", help="Its id in another system. It is unique."),
    click.option("--stripe-customer-id", metavar="ID|none", help="A customer that Stripe has already."),
    tenant_limit_options,
)


async def _with_plan_id(tx: Transaction, options: dict[str, str | None]) -> dict[str, str | None]:
    plan = options["plan_id"]
    return options | {"plan_id": await plan_id_of(tx, plan)} if plan and plan.lower() != "none" else options


@click.group()
def tenants() -> None:
    """Manage tenants. TENANT is an id, a name or an external id."""


@tenants.command("create")
@click.argument("name")
@click.option("--currency", help="An ISO 4217 code.  [default: USD]")
@_terms
@database_job
async def create_tenant(tx: Transaction, **options: str | None) -> Tenant:
    """Add a tenant."""
    return await service.create_tenant(tx, from_options(NewTenant, await _with_plan_id(tx, options)))


@tenants.command("update")
@click.argument("tenant")
@click.option("--name", help="A new name.")
@_terms
@database_job
async def update_tenant(tx: Transaction, tenant_id: str, **options: str | None) -> Tenant:
    """Change what the options name, and leave the rest."""
    change = from_options(TenantChange, await _with_plan_id(tx, options))
    return await service.update_tenant(tx, tenant_id, change)


@tenants.command("list")
@click.option("--external-id", metavar="TEXT", help="Only the tenant that has it.")
@database_job
async def list_tenants(tx: Transaction, external_id: str | None) -> list[Tenant]:
    """List the tenants with their balances."""
    return await every_page(partial(repository.list_tenants, tx, external_id=external_id))


@tenants.command("credit")
@click.argument("tenant")
@click.argument("amount")
@click.option("--reference", required=True, help="Such as a payment's id. Each is credited only once.")
@database_job
async def credit_tenant(tx: Transaction, tenant_id: str, amount: str, reference: str) -> LedgerEntry:
    """Add to a tenant's balance."""
    credit = validated(NewCredit, {"amount": amount, "reference": reference})
    return await settling.credit_tenant(tx, tenant_id, credit)


@tenants.command("write-off")
@click.argument("tenant")
@click.argument("amount", required=False)
@click.option("--reference", required=True, help="Such as a ticket's number. Each is written off only once.")
@database_job
async def write_off_debt(tx: Transaction, tenant_id: str, amount: str | None, reference: str) -> LedgerEntry:
    """Give up AMOUNT of what a tenant owes, or all of it."""
    new = validated(NewWriteOff, {"amount": amount, "reference": reference})
    return await settling.write_off(tx, tenant_id, new)


@tenants.command("promote")
@click.argument("tenant")
@click.argument("amount")
@click.option("--reference", required=True, help="Such as a campaign's name. Each is given only once.")
@click.option("--expires-at", required=True, metavar="TIME", help="Or a date, in the billing time zone.")
@database_job
async def promote_tenant(tx: Transaction, tenant_id: str, expires_at: str, **options: str) -> Promotion:
    """Give promotional credit, which is used first."""
    end = parse_time(expires_at, (await get_settings(tx)).zone, "expires_at")
    return await add_promotion(tx, tenant_id, from_options(NewPromotion, options, expires_at=end))


@tenants.command("promotions")
@click.argument("tenant")
@database_report
async def show_promotions(tx: Transaction, tenant_id: str) -> list[PromotionBalance]:
    """List a tenant's promotional credit, with what remains of it."""
    return await list_promotions(tx, tenant_id)


@tenants.command("owed")
@click.argument("tenant")
@database_report
async def show_amount_owed(tx: Transaction, tenant_id: str) -> AmountOwed:
    """Show what a tenant owes, and how its balance, unpaid invoices and next invoice add up to that."""
    return await amount_owed(tx, tenant_id)


@tenants.command("suspend")
@click.argument("tenant")
@database_job
async def suspend_tenant(tx: Transaction, tenant_id: str) -> Tenant:
    """Refuse all of a tenant's keys."""
    return await set_suspended(tx, tenant_id, suspended=True)


@tenants.command("resume")
@click.argument("tenant")
@database_job
async def resume_tenant(tx: Transaction, tenant_id: str) -> Tenant:
    """End a suspension."""
    return await set_suspended(tx, tenant_id, suspended=False)


@tenants.command("transcript")
@click.argument("request_id")
@database_job
async def show_transcript(tx: Transaction, request_id: str) -> Transcript:
    """Print a request's prompt and reply, if its tenant has them kept. The tenant sees that it was read."""
    return await read_transcript(tx, request_id, own_tenant_id=None)


@tenants.command("erase")
@click.argument("tenant")
@click.option("--end-user", help="Only take this one's name off the tenant's usage.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@database_command
async def erase(database: Database, tenant: str, end_user: str | None, yes: bool) -> Erasure | EndUserErasure:
    """Delete a tenant's cache, transcripts, responses, files, batches and receipts. Books and keys stay."""
    async with database.read() as tx:
        found = await repository.get_tenant(tx, await tenant_id_of(tx, tenant))
    if not yes:
        whose = f"{found.name} ({found.id})"
        what = (
            f"all that {whose} has cached and stored"
            if end_user is None
            else f"the end user {end_user!r} of {whose}"
        )
        question = f"Erase {what}? It cannot be undone."
        # The event loop's handler would put Ctrl-C off until the question is answered.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        click.confirm(question, abort=True, err=True)
    if end_user is not None:
        return await erase_end_user(database, found.id, end_user, cli_actor())
    return await erase_tenant(database, found.id, cli_actor())
