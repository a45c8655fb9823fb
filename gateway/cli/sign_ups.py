from functools import partial

import click

from saltgate.billing.accounts.plans import plan_id_of
from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.sign_up import approval, settings
from saltgate.billing.sign_up.repository import list_applications
from saltgate.billing.sign_up.schemas import Decided, Refusal, SignUp, SignUpSettings, SignUpSettingsChange
from saltgate.gateway.cli.jobs import database_job, database_report, every_page
from saltgate.gateway.cli.options import from_options
from saltgate.gateway.cli.settings import choice_of


@click.group("sign-ups")
def sign_ups() -> None:
    """Say what those who sign up get, and decide on their requests."""


@sign_ups.command("show")
@database_report
async def show_settings(tx: Transaction) -> SignUpSettings:
    """Show what a new tenant gets."""
    return await settings.get_sign_up_settings(tx)


@sign_ups.command("set")
@click.option("--plan", "plans", multiple=True, metavar="PLAN|none", help="An id or a name. Repeatable.")
@click.option("--currency", help="An ISO 4217 code.")
@click.option("--trial-credit", metavar="AMOUNT|none", help="Free credit, once for each mailbox.")
@click.option("--trial-days", metavar="N", help="Until what is left of it expires.")
@database_job
async def change_settings(tx: Transaction, plans: tuple[str, ...], **options: str | None) -> SignUpSettings:
    """Change what the options name, and leave the rest. The plans given replace those on offer."""
    plan_ids = [await plan_id_of(tx, one) for one in plans if one.lower() != "none"] if plans else None
    change = from_options(SignUpSettingsChange, options, plan_ids=plan_ids)
    return await settings.update_sign_up_settings(tx, change)


@sign_ups.command("list")
@click.option("--status", type=choice_of(Decided))
@database_report
async def list_sign_ups(tx: Transaction, status: Decided | None) -> list[SignUp]:
    """List the requests for an account that have no tenant yet."""
    return await every_page(partial(list_applications, tx, status=status))


@sign_ups.command()
@click.argument("applicant")
@database_job
async def approve(tx: Transaction, applicant: str) -> SignUp:
    """Mail a link that opens the account. APPLICANT is the request's id, or its address."""
    return await approval.approve(tx, await _id_of(tx, applicant))


@sign_ups.command()
@click.argument("applicant")
@click.option("--reason", help="It goes into the mail.")
@database_job
async def decline(tx: Transaction, applicant: str, reason: str | None) -> SignUp:
    """Tell an applicant that it gets no account. APPLICANT is the request's id, or its address."""
    return await approval.decline(tx, await _id_of(tx, applicant), from_options(Refusal, {"reason": reason}))


async def _id_of(tx: Transaction, applicant: str) -> str:
    """An address stands for its latest request."""
    for one in await every_page(partial(list_applications, tx)):
        if applicant.strip().lower() in (one.id, one.email):
            return one.id
    raise NotFoundError(f"There is no request for an account with the id or address {applicant!r}.")
