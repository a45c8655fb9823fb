"""Stripe's webhooks. An event only says what to look at: no amount in it is believed."""

from contextlib import suppress

import msgspec
import stripe
from msgspec import Struct

from billing.accounts.repository import get_tenant
from billing.alerts.repository import raise_alert
from billing.errors import InvalidInputError, NotFoundError
from billing.invoices.overdue import alert_data
from billing.invoices.repository import change_state, get_invoice_locked
from billing.outbox.repository import enqueue
from billing.payments.repository import add_event
from billing.payments.schemas import INVOICE_TAG, TENANT_TAG
from billing.store.transaction import Transaction

_REVERSALS = ("charge.refund", "charge.dispute.", "refund.")


class _Subject(Struct):
    id: str = ""
    metadata: dict[str, str] | None = None
    payment_intent: str | None = None
    attempt_count: int = 0

    def tag(self, name: str) -> str:
        return (self.metadata or {}).get(name, "")


class _Data(Struct):
    object: _Subject


class Event(Struct):
    id: str
    type: str
    livemode: bool
    data: _Data


def verified(body: bytes, signature: str, secret: str) -> Event:
    try:
        stripe.WebhookSignature.verify_header(
            body.decode(), signature, secret, stripe.Webhook.DEFAULT_TOLERANCE
        )
        return msgspec.json.decode(body, type=Event)
    except (stripe.SignatureVerificationError, UnicodeError, TypeError) as error:
        raise InvalidInputError(f"The Stripe-Signature does not hold: {error}.") from None
    except msgspec.DecodeError as error:
        raise InvalidInputError(f"This is no snapshot event of Stripe's: {error}.") from None


async def receive(tx: Transaction, event: Event) -> None:
    if not await add_event(tx, event.id, event.type):
        return
    subject = event.data.object
    with suppress(NotFoundError):  # the Stripe account may serve other things too
        if event.type.startswith("invoice."):
            await _about_invoice(tx, subject, has_failed=event.type == "invoice.payment_failed")
        elif event.type.startswith("checkout.session."):
            await _about_top_up(tx, subject, has_failed=event.type.endswith("payment_failed"))
        elif event.type.startswith(_REVERSALS) and subject.payment_intent:
            await enqueue(tx, "stripe_payment", subject.payment_intent, None)


async def _about_invoice(tx: Transaction, remote: _Subject, *, has_failed: bool) -> None:
    invoice = await get_invoice_locked(tx, remote.tag(INVOICE_TAG))
    await enqueue(tx, "stripe_invoice", invoice.id, invoice.tenant_id)
    tenant, occasion = await get_tenant(tx, invoice.tenant_id), f"{remote.id} {remote.attempt_count}"
    if has_failed and await raise_alert(
        tx, "payment.failed", occasion, tenant, stripe_id=remote.id, **alert_data(invoice)
    ):
        await change_state(tx, invoice, failed_payments=invoice.failed_payments + 1)


async def _about_top_up(tx: Transaction, session: _Subject, *, has_failed: bool) -> None:
    tenant = await get_tenant(tx, session.tag(TENANT_TAG))
    await enqueue(tx, "stripe_top_up", session.id, tenant.id)
    if has_failed:
        await raise_alert(tx, "payment.failed", session.id, tenant, stripe_id=session.id)
