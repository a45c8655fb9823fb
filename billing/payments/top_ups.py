"""Prepaid credit, bought through Stripe Checkout."""

from datetime import UTC, datetime, timedelta

import stripe

from billing.accounts.repository import get_tenant
from billing.accounts.schemas import Tenant
from billing.audit.repository import audit
from billing.currencies import checked_payable
from billing.errors import ConflictError, InvalidInputError
from billing.ids import new_id
from billing.invoices.settling import apply_funds
from billing.ledger.books import lock_books
from billing.ledger.schemas import Move
from billing.ledger.service import post_once
from billing.outbox.repository import count_messages, enqueue
from billing.outbox.schemas import Message
from billing.payments.api import Attempt, StripeApi, tag_of
from billing.payments.customers import Customers
from billing.payments.schemas import TENANT_TAG, NewTopUp, TopUp
from billing.payments.units import chargeable, from_stripe, to_stripe
from billing.store.database import Database
from billing.store.transaction import Transaction

_LOOK_AGAIN_AFTER = timedelta(minutes=10)  # in case a webhook never comes
_OPEN_FOR = timedelta(hours=1)
_MOST_OPEN = 20
_CANNOT_SUCCEED = ("requires_payment_method", "canceled")


class TopUps:
    def __init__(self, database: Database, api: StripeApi, customers: Customers) -> None:
        self._database = database
        self._stripe = api.v1
        self._customers = customers

    async def start(self, tenant_id: str, new: NewTopUp, actor: str) -> TopUp:
        async with self._database.read() as tx:
            await _check(tx, tenant := await get_tenant(tx, tenant_id), new)
        attempt, expires_at = Attempt(new_id("top", tx.now)), tx.now + _OPEN_FOR
        params = _session(tenant, await self._customers.up_to_date(tenant, attempt), new, expires_at)
        try:
            session = await self._stripe.checkout.sessions.create_async(params, attempt.options(params))
        except stripe.InvalidRequestError as error:
            raise InvalidInputError(f"Stripe refused this top-up: {error.user_message}") from error
        async with self._database.write(actor) as tx:
            await enqueue(tx, "stripe_top_up", session.id, tenant.id, tx.now + _LOOK_AGAIN_AFTER)
            await audit(tx, "top_up.start", tenant.id, session.id, new)
        expires_at = datetime.fromtimestamp(session.expires_at, UTC)
        return TopUp(session.id, tenant.id, new.amount, tenant.currency, str(session.url), expires_at)

    async def sync(self, message: Message) -> datetime | None:
        session = await self._stripe.checkout.sessions.retrieve_async(
            message.subject, {"expand": ["payment_intent"]}
        )
        async with self._database.write() as tx:
            await credit_if_paid(tx, session)
        return tx.now + _LOOK_AGAIN_AFTER if _may_yet_be_paid(session) else None


async def credit_if_paid(tx: Transaction, session: stripe.checkout.Session) -> None:
    if session.payment_status == "paid" and session.amount_total and session.currency:
        paid = from_stripe(session.amount_total, session.currency)
        await lock_books(tx, tenant_id := tag_of(session, TENANT_TAG))
        if await post_once(tx, tenant_id, Move("payment", paid, session.id)):
            await apply_funds(tx, tenant_id)


def _may_yet_be_paid(session: stripe.checkout.Session) -> bool:
    """A bank debit takes days after its session is complete."""
    payment = session.payment_intent
    is_pending = isinstance(payment, stripe.PaymentIntent) and payment.status not in _CANNOT_SUCCEED
    return session.payment_status == "unpaid" and (
        session.status == "open" or (session.status == "complete" and is_pending)
    )


async def _check(tx: Transaction, tenant: Tenant, new: NewTopUp) -> None:
    if tenant.billing != "prepaid":
        raise ConflictError("Top-ups are for prepaid tenants; this one pays by invoice.")
    checked_payable(new.amount, tenant.currency, "amount")
    if (amount := chargeable(new.amount, tenant.currency)) != new.amount:
        raise InvalidInputError(f"Stripe cannot charge {new.amount}; try {amount}.", param="amount")
    if await count_messages(tx, "stripe_top_up", tenant.id) >= _MOST_OPEN:
        raise ConflictError(f"{_MOST_OPEN} top-ups wait to be paid. Pay one, or try again in an hour.")


def _session(
    tenant: Tenant, customer_id: str, new: NewTopUp, expires_at: datetime
) -> stripe.params.checkout.SessionCreateParams:
    params: stripe.params.checkout.SessionCreateParams = {
        "mode": "payment",
        "customer": customer_id,
        "client_reference_id": tenant.id,
        "line_items": [
            {
                "quantity": 1,
                "price_data": {
                    "currency": tenant.currency.lower(),
                    "unit_amount": to_stripe(new.amount, tenant.currency),
                    "product_data": {"name": "Prepaid credit"},
                },
            }
        ],
        "success_url": new.success_url,
        "expires_at": int(expires_at.timestamp()),
        "metadata": {TENANT_TAG: tenant.id},
    }
    if new.cancel_url:
        params["cancel_url"] = new.cancel_url
    return params
