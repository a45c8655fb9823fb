"""Saving a card at Stripe Checkout, following it, and having Stripe forget it."""

import stripe

from saltgate.billing.accounts.audit import audit
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.outbox.messages import OutboxMessage, enqueue
from saltgate.billing.payments.api import Attempt, StripeApi, tag_of, unless_missing
from saltgate.billing.payments.automatic import repository
from saltgate.billing.payments.automatic.repository import lock, save
from saltgate.billing.payments.automatic.schemas import Card
from saltgate.billing.payments.automatic.service import remove_card
from saltgate.billing.payments.schemas import CARD_TAG, TENANT_TAG

_CONSENT = (
    "Your card will be saved. While you have automatic top-up turned on, it is charged the amount that you "
    "choose whenever your credit falls below your threshold, up to your monthly cap. You can turn that off "
    "or remove the card at any time."
)


class Cards:
    def __init__(self, database: Database, api: StripeApi) -> None:
        self._database = database
        self._methods = api.v1.payment_methods
        self._setups = api.v1.setup_intents

    async def ask_for_card(self, tenant_id: str, params: stripe.params.checkout.SessionCreateParams) -> None:
        """Make the Checkout Session of these `params` take only a card, and save it with consent."""
        async with self._database.write() as tx:
            _, arrangement = await lock(tx, tenant_id)
            arrangement = await save(tx, arrangement, last_serial=arrangement.last_serial + 1)
        params["metadata"] = {TENANT_TAG: tenant_id, CARD_TAG: str(arrangement.last_serial)}
        params["allowed_payment_method_types"] = ["card"]
        params["custom_text"] = {"submit": {"message": _CONSENT}}
        if params["mode"] == "payment":
            params["payment_intent_data"] = {"setup_future_usage": "off_session"}

    async def save_if_given(self, session: stripe.checkout.Session) -> None:
        """Keep the card of a session that asked for one. Its `payment_intent` must be expanded."""
        if not (serial := tag_of(session, CARD_TAG)):
            return
        setup = session.setup_intent
        intent = await self._setups.retrieve_async(str(setup)) if setup else session.payment_intent
        if not intent or isinstance(intent, str) or intent.status != "succeeded":
            return
        if method := await self._attached(str(intent.payment_method)):
            async with self._database.write() as tx:
                await _keep(tx, tag_of(session, TENANT_TAG), method, int(serial))

    async def refresh(self, tenant_id: str) -> None:
        """Take over what has happened to the card at Stripe: its bank renewed it, or it was removed."""
        async with self._database.read() as tx:
            if not (method_id := (await repository.arrangement_of(tx, tenant_id)).payment_method_id):
                return
        method = await self._attached(method_id)
        async with self._database.write() as tx:
            _, arrangement = await lock(tx, tenant_id)
            if arrangement.payment_method_id == method_id:
                await (save(tx, arrangement, card=_card(method)) if method else remove_card(tx, tenant_id))

    async def detach(self, message: OutboxMessage) -> None:
        async with self._database.read() as tx:
            if await repository.holders_of(tx, message.subject):
                return
        if await self._attached(message.subject):
            await self._methods.detach_async(message.subject, {}, Attempt.at(message).options("detach"))

    async def _attached(self, method_id: str) -> stripe.PaymentMethod | None:
        with unless_missing():
            if (method := await self._methods.retrieve_async(method_id)).customer:
                return method
        return None


async def _keep(tx: Transaction, tenant_id: str, method: stripe.PaymentMethod, serial: int) -> None:
    _, before = await lock(tx, tenant_id)
    unwanted: str | None = method.id
    if serial > before.card_serial:
        unwanted = before.payment_method_id
        await save(
            tx,
            before,
            card=_card(method),
            payment_method_id=method.id,
            customer_id=str(method.customer),
            card_serial=serial,
            last_serial=max(serial, before.last_serial),
        )
        await audit(tx, "card.save", tenant_id, tenant_id)
    if unwanted and not await repository.holders_of(tx, unwanted):
        await enqueue(tx, "stripe_card", unwanted, tenant_id)


def _card(method: stripe.PaymentMethod) -> Card:
    assert method.card
    return Card(method.card.brand, method.card.last4, method.card.exp_month, method.card.exp_year)
