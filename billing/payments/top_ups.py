"""Stripe Checkout, at which a tenant buys prepaid credit, saves a card, or both."""

from datetime import UTC, datetime, timedelta

import stripe

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.outbox.messages import OutboxMessage, count_messages, enqueue
from saltgate.billing.payments.api import Attempt, StripeApi, tag_of
from saltgate.billing.payments.automatic.cards import Cards
from saltgate.billing.payments.automatic.schemas import CardPage, NewCard
from saltgate.billing.payments.checks import check_top_up
from saltgate.billing.payments.credit import credit_top_up
from saltgate.billing.payments.customers import Customers
from saltgate.billing.payments.schemas import TENANT_TAG, NewTopUp, TopUp
from saltgate.billing.payments.units import from_stripe, to_stripe

_LOOK_AGAIN_AFTER = timedelta(minutes=10)  # in case a webhook never comes
_OPEN_FOR = timedelta(hours=1)
_MOST_OPEN = 20
_CANNOT_SUCCEED = ("requires_payment_method", "canceled")


class TopUps:
    def __init__(self, database: Database, api: StripeApi, customers: Customers, cards: Cards) -> None:
        self._database = database
        self._sessions = api.v1.checkout.sessions
        self._customers = customers
        self._cards = cards

    async def start(self, tenant_id: str, new: NewTopUp, actor: str) -> TopUp:
        page = await self.open_page(tenant_id, new, actor)
        return TopUp(page.id, tenant_id, new.amount, page.currency, page.url, page.expires_at)

    async def open_page(self, tenant_id: str, new: NewTopUp | NewCard, actor: str) -> CardPage:
        async with self._database.read() as tx:
            check_top_up(tenant := await get_tenant(tx, tenant_id), new.amount)
            if await count_messages(tx, "stripe_top_up", tenant.id) >= _MOST_OPEN:
                raise ConflictError(
                    f"{_MOST_OPEN} top-ups wait to be paid. Pay one, or try again in an hour."
                )
        attempt, expires_at = Attempt(new_id("top", tx.now)), tx.now + _OPEN_FOR
        params = _session(tenant, (await self._customers.up_to_date(tenant, attempt)).id, new, expires_at)
        if saves_card := isinstance(new, NewCard):
            await self._cards.ask_for_card(tenant.id, params)
        try:
            session = await self._sessions.create_async(params, attempt.options(params))
        except stripe.InvalidRequestError as error:
            raise InvalidInputError(f"Stripe refused this top-up: {error.user_message}") from error
        async with self._database.write(actor) as tx:
            await enqueue(tx, "stripe_top_up", session.id, tenant.id, tx.now + _LOOK_AGAIN_AFTER)
            await audit(tx, "card.request" if saves_card else "top_up.start", tenant.id, session.id, new)
        expires_at = datetime.fromtimestamp(session.expires_at, UTC)
        return CardPage(session.id, tenant.id, new.amount, tenant.currency, str(session.url), expires_at)

    async def sync(self, message: OutboxMessage) -> datetime | None:
        session = await self._sessions.retrieve_async(message.subject, {"expand": ["payment_intent"]})
        async with self._database.write() as tx:
            await credit_if_paid(tx, session)
        await self._cards.save_if_given(session)
        return tx.now + _LOOK_AGAIN_AFTER if _may_yet_be_paid(session) else None


async def credit_if_paid(tx: Transaction, session: stripe.checkout.Session) -> None:
    if session.payment_status == "paid" and session.amount_total and session.currency:
        paid = from_stripe(session.amount_total - tax_of(session), session.currency)
        await credit_top_up(tx, tag_of(session, TENANT_TAG), paid, session.id)


def tax_of(session: stripe.checkout.Session) -> int:
    """What Stripe collected for a tax office, which buys no credit."""
    return session.total_details.amount_tax if session.total_details else 0


def _may_yet_be_paid(session: stripe.checkout.Session) -> bool:
    """Whether the session is open, or waits for a bank debit, which takes days after it is complete."""
    payment = session.payment_intent
    is_pending = isinstance(payment, stripe.PaymentIntent) and payment.status not in _CANNOT_SUCCEED
    is_live = session.status == "open" or (session.status == "complete" and is_pending)
    return session.payment_status != "paid" and is_live


def _session(
    tenant: Tenant, customer_id: str, new: NewTopUp | NewCard, expires_at: datetime
) -> stripe.params.checkout.SessionCreateParams:
    params: stripe.params.checkout.SessionCreateParams = {
        "mode": "setup" if new.amount is None else "payment",
        "customer": customer_id,
        "client_reference_id": tenant.id,
        "success_url": new.success_url,
        "expires_at": int(expires_at.timestamp()),
        "metadata": {TENANT_TAG: tenant.id},
    }
    if new.amount is not None:
        params["line_items"] = [
            {
                "quantity": 1,
                "price_data": {
                    "currency": tenant.currency.lower(),
                    "unit_amount": to_stripe(new.amount, tenant.currency),
                    "product_data": {"name": "Prepaid credit"},
                },
            }
        ]
        # The operator is the seller, and its invoices have the tax. Many accounts have this on by default.
        params["managed_payments"] = {"enabled": False}
    if new.cancel_url:
        params["cancel_url"] = new.cancel_url
    return params
