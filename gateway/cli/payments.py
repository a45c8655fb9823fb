from functools import partial

import click

from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices import credit_notes, reversing
from saltgate.billing.invoices.repository import get_document
from saltgate.billing.invoices.schemas import CreditNote
from saltgate.billing.ledger.payments import Payment, PaymentFilter, PaymentKind, PaymentMethod, list_payments
from saltgate.billing.ledger.promotions import Promotion
from saltgate.billing.ledger.schemas import NewReversal
from saltgate.billing.payments.automatic.schemas import AutoTopUp
from saltgate.billing.payments.automatic.service import Stop, get_auto_top_up, stop_by_operator
from saltgate.gateway.cli.jobs import database_job, database_report, every_page
from saltgate.gateway.cli.settings import choice_of
from saltgate.gateway.validation import validated


@click.group()
def payments() -> None:
    """List payments, reverse what was entered by mistake, and see or stop automatic top-ups."""


@payments.command("list")
@click.option("--tenant", help="Only this one's.")
@click.option("--month", metavar="YYYY-MM", help="Only those entered in this billing month.")
@click.option("--kind", type=choice_of(PaymentKind), help="[default: all but write-offs]")
@click.option("--method", type=choice_of(PaymentMethod))
@database_report
async def show_payments(
    tx: Transaction,
    tenant_id: str | None,
    month: str | None,
    kind: PaymentKind | None,
    method: PaymentMethod | None,
) -> list[Payment]:
    """List payments, credits, refunds and disputes, newest first."""
    which = await PaymentFilter(tenant_id, kind, method).in_month(tx, month)
    return await every_page(partial(list_payments, tx, which=which))


@payments.command("reverse")
@click.argument("entry_id", metavar="ID")
@click.option("--reason", required=True, help="The tenant can see it.")
@database_job
async def reverse(tx: Transaction, entry_id: str, reason: str) -> Payment | Promotion | CreditNote:
    """Reverse a payment, credit, write-off, promotion or credit note. A note's number serves as its ID."""
    new = validated(NewReversal, {"reason": reason})
    if entry_id.startswith("led_"):
        return await reversing.reverse_payment(tx, entry_id, new)
    if entry_id.startswith("promo_"):
        return await reversing.reverse_promotion(tx, entry_id, new)
    if not isinstance(note := await get_document(tx, entry_id), CreditNote):
        raise InvalidInputError(
            f"{entry_id} is an invoice. `saltgate payments list` has the ids of payments."
        )
    return await credit_notes.reverse_credit_note(tx, note.id, new)


@payments.command("auto-top-up")
@click.argument("tenant")
@database_report
async def show_auto_top_up(tx: Transaction, tenant_id: str) -> AutoTopUp:
    """Show a tenant's automatic top-up, and its saved card."""
    return await get_auto_top_up(tx, tenant_id)


@payments.command("stop-auto-top-up")
@click.argument("tenant")
@click.option("--reason", help="The tenant is told it.")
@database_job
async def stop_auto_top_up(tx: Transaction, tenant_id: str, reason: str | None) -> AutoTopUp:
    """Stop charging a tenant's card. Only the tenant can resume."""
    return await stop_by_operator(tx, tenant_id, Stop(reason))
