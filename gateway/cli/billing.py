from functools import partial

import click

from saltgate.billing.accounts.settings import (
    BillingSettings,
    BillingSettingsChange,
    Collection,
    Party,
    get_settings,
)
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.outbox.alerts import Alert, list_alerts
from saltgate.billing.outbox.messages import OutboxMessage, list_failing
from saltgate.gateway.cli.jobs import database_job, database_report, every_page
from saltgate.gateway.cli.options import body_of, from_options
from saltgate.gateway.cli.settings import choice_of


@click.group()
def billing() -> None:
    """Manage how tenants are billed."""


@billing.command("show")
@database_report
async def show_settings(tx: Transaction) -> BillingSettings:
    """Show the billing settings."""
    return await get_settings(tx)


@billing.command("set")
@click.option("--seller-name", metavar="TEXT", help="Who issues the invoices.")
@click.option("--seller-address", metavar="TEXT|none", help="\\n starts a new line.")
@click.option("--seller-email", metavar="TEXT|none")
@click.option("--seller-tax-id", metavar="TEXT|none")
@click.option("--timezone", metavar="NAME", help="Months end in it, from the next. Such as Europe/Warsaw.")
@click.option("--invoice-prefix", metavar="TEXT", help="Before the number.")
@click.option("--credit-note-prefix", metavar="TEXT", help="Before the number.")
@click.option("--tax-name", metavar="TEXT", help="Such as VAT.")
@click.option("--note", metavar="TEXT|none", help="On each invoice, such as how to pay.")
@click.option("--days-to-pay", metavar="N", help="Until an invoice is overdue.")
@click.option("--finalize-automatically", metavar="true|false", help="With false, a month ends in drafts.")
@click.option("--suspend-after-days-overdue", metavar="N|none")
@click.option("--budget-alert-percents", metavar="N,...|none", help="Of a monthly budget.")
@click.option("--stripe-collection", type=choice_of(Collection))
@database_job
async def change_settings(
    tx: Transaction, budget_alert_percents: str | None, **options: str | None
) -> BillingSettings:
    """Change what the options name, and leave the rest."""
    seller = body_of({name: options.pop(f"seller_{name}") for name in Party.__struct_fields__})
    percents = None
    if budget_alert_percents is not None:
        percents = [one for one in budget_alert_percents.replace(",", " ").split() if one.lower() != "none"]
    change = from_options(
        BillingSettingsChange, options, seller=seller or None, budget_alert_percents=percents
    )
    return await update_settings(tx, change)


@billing.command("alerts")
@database_report
async def show_alerts(tx: Transaction) -> list[Alert]:
    """List the alerts, newest first."""
    return await every_page(partial(list_alerts, tx))


@billing.command("failing-deliveries")
@database_report
async def show_failing_deliveries(tx: Transaction) -> list[OutboxMessage]:
    """List the work for Stripe or the alert URL whose last try failed, and why."""
    return await every_page(partial(list_failing, tx))
