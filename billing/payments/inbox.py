"""Stripe's webhooks. An event only says what to look at: no amount in it is believed."""

from contextlib import suppress

import msgspec
import stripe
from msgspec import Struct

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.core.errors import InvalidInputError, NotFoundError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.overdue import alert_data
from saltgate.billing.invoices.repository import change_state, get_invoice_locked
from saltgate.billing.outbox.alerts import raise_alert
from saltgate.billing.outbox.messages import enqueue
from saltgate.billing.payments.automatic.repository import holders_of
from saltgate.billing.payments.repository import stripe_events
from saltgate.billing.payments.schemas import CHARGE_TAG, INVOICE_TAG, TENANT_TAG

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


class StripeEvent(Struct):
    id: str
    type: str
    livemode: bool
    data: _Data


def verified(body: bytes, signature: str, secret: str) -> StripeEvent:
    try:
        stripe.WebhookSignature.verify_header(
            body.decode(), signature, secret, stripe.Webhook.DEFAULT_TOLERANCE
        )
        return msgspec.json.decode(body, type=StripeEvent)
    except (stripe.SignatureVerificationError, UnicodeError, TypeError) as error:
        raise InvalidInputError(f"The Stripe-Signature does not hold: {error}.") from None
    except msgspec.DecodeError as error:
        raise InvalidInputError(f"This is no snapshot event of Stripe's: {error}.") from None


async def receive(tx: Transaction, event: StripeEvent) -> None:
    if not await tx.add_new(stripe_events, id=event.id, type=event.type, received_at=tx.now):
        return
    subject = event.data.object
    with suppress(NotFoundError):  # the Stripe account may serve other things too
        if event.type.startswith("invoice."):
            await _about_invoice(tx, subject, has_failed=event.type == "invoice.payment_failed")
        elif event.type.startswith("checkout.session."):
            await _about_top_up(tx, subject, has_failed=event.type.endswith("payment_failed"))
        elif event.type.startswith("payment_intent.") and subject.tag(CHARGE_TAG):
            tenant = await get_tenant(tx, subject.tag(TENANT_TAG))
            await enqueue(tx, "stripe_auto_top_up", tenant.id, tenant.id)
        elif event.type.startswith("payment_method."):
            for holder in await holders_of(tx, subject.id):
                await enqueue(tx, "stripe_auto_top_up", holder.id, holder.id)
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
