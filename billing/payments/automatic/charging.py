"""Charges a saved card at Stripe, once.

A PaymentIntent is first made unconfirmed, which moves no money. Its id is stored, and only then is it
confirmed. Stripe lets one succeed only once, so no crash, second worker or expired key can charge twice.
"""

from datetime import UTC, datetime, timedelta

import stripe

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.outbox.messages import OutboxMessage
from saltgate.billing.payments.api import PAGE, Attempt, StripeApi, created_since, tag_of, unless_missing
from saltgate.billing.payments.automatic import charges, repository
from saltgate.billing.payments.automatic.cards import Cards
from saltgate.billing.payments.automatic.repository import Charge
from saltgate.billing.payments.automatic.schemas import Cause
from saltgate.billing.payments.customers import Customers
from saltgate.billing.payments.schemas import CHARGE_TAG, TENANT_TAG
from saltgate.billing.payments.units import from_stripe, to_stripe

_LOOK_AGAIN_AFTER = timedelta(seconds=30)  # in case a webhook never comes


class Charging:
    def __init__(self, database: Database, api: StripeApi, customers: Customers, cards: Cards) -> None:
        self._database = database
        self._intents = api.v1.payment_intents
        self._customers = customers
        self._cards = cards

    async def sync(self, message: OutboxMessage) -> datetime | None:
        """Enter what Stripe has charged a tenant, and then go on with the charge that is under way."""
        async with self._database.read() as tx:
            tenant = await get_tenant(tx, message.subject)
        intents = await self._recent(tenant)
        for intent in intents:
            async with self._database.write() as tx:
                await credit_if_charged(tx, intent)
        await self._cards.refresh(tenant.id)
        if any(one.status == "processing" for one in intents):
            return self._database.clock() + _LOOK_AGAIN_AFTER
        if charge := await self._under_way(tenant.id):
            begun = next((one.id for one in intents if tag_of(one, CHARGE_TAG) == charge.id), None)
            await self._advance(charge, charge.payment_intent_id or begun, tenant, Attempt.at(message))
        return self._database.clock() + _LOOK_AGAIN_AFTER if await self._under_way(tenant.id) else None

    async def _under_way(self, tenant_id: str) -> Charge | None:
        async with self._database.read() as tx:
            return await repository.find_charge(
                tx, (await repository.arrangement_of(tx, tenant_id)).charge_id
            )

    async def _recent(self, tenant: Tenant) -> list[stripe.PaymentIntent]:
        """Those made since the last charge that we know of, oldest first. A restored database lacks some."""
        async with self._database.read() as tx:
            since = created_since(await repository.last_charged_at(tx, tenant.id) or tenant.created_at)
        found: list[stripe.PaymentIntent] = []
        for customer_id in await self._customers.known_ids(tenant.id):
            with unless_missing():
                page = await self._intents.list_async(
                    {"customer": customer_id, "created": {"gte": since}, "limit": PAGE}
                )
                found += [one async for one in page.auto_paging_iter() if tag_of(one, CHARGE_TAG)]
        theirs = (one for one in found if tag_of(one, TENANT_TAG) == tenant.id)
        return sorted(theirs, key=lambda one: one.created)

    async def _advance(self, charge: Charge, intent_id: str | None, tenant: Tenant, attempt: Attempt) -> None:
        try:
            intent_id = intent_id or await self._create(charge, tenant.currency, attempt)
            intent = await self._intents.retrieve_async(intent_id)
        except (stripe.InvalidRequestError, stripe.CardError) as error:
            async with self._database.write() as tx:
                await charges.end_unpaid(tx, charge, intent_id, "refused", error.user_message)
            return
        refusal = None
        if intent.status == "requires_confirmation":
            refusal = await self._confirm_if_approved(charge, intent.id, attempt)
            intent = await self._intents.retrieve_async(intent.id)
        cause, detail = _failure(intent) or ("refused" if refusal else None, refusal)
        if intent.status in ("requires_confirmation", "requires_action"):
            intent = await self._intents.cancel_async(intent.id, {}, attempt.options("cancel", intent.id))
        async with self._database.write() as tx:
            await credit_if_charged(tx, intent)
            if intent.status in ("canceled", "requires_payment_method"):
                await charges.end_unpaid(tx, charge, intent.id, cause, detail)

    async def _create(self, charge: Charge, currency: str, attempt: Attempt) -> str:
        params: stripe.params.PaymentIntentCreateParams = {
            "amount": to_stripe(charge.amount, currency),
            "currency": currency.lower(),
            "customer": charge.customer_id,
            "payment_method": charge.payment_method_id,
            "allowed_payment_method_types": ["card"],
            "description": "Prepaid credit, topped up automatically",
            "metadata": {TENANT_TAG: charge.tenant_id, CHARGE_TAG: charge.id},
        }
        return (await self._intents.create_async(params, attempt.options(params))).id

    async def _confirm_if_approved(self, charge: Charge, intent_id: str, attempt: Attempt) -> str | None:
        """Return Stripe's words if it refuses the request. A decline is on the PaymentIntent afterwards."""
        async with self._database.write() as tx:
            if not await charges.approve(tx, charge, intent_id):
                return None
        try:
            await self._intents.confirm_async(
                intent_id, {"off_session": True}, attempt.options("confirm", intent_id)
            )
        except (stripe.InvalidRequestError, stripe.CardError) as error:
            return str(error.user_message)
        return None


async def credit_if_charged(tx: Transaction, intent: stripe.PaymentIntent) -> None:
    if intent.status == "succeeded":
        created_at = datetime.fromtimestamp(intent.created, UTC)
        paid = Charge(
            id=tag_of(intent, CHARGE_TAG),
            tenant_id=tag_of(intent, TENANT_TAG),
            status="succeeded",
            amount=from_stripe(intent.amount, intent.currency),
            month=(await get_calendar(tx)).month_of(created_at).name,
            payment_method_id=str(intent.payment_method),
            customer_id=str(intent.customer),
            created_at=created_at,
            payment_intent_id=intent.id,
        )
        await charges.end_paid(tx, paid)


def _failure(intent: stripe.PaymentIntent) -> tuple[Cause, str | None] | None:
    error = intent.to_dict().get("last_payment_error") or {}
    codes = error.get("code"), error.get("decline_code")
    if intent.status == "requires_action" or "authentication_required" in codes:
        return "authentication_required", None
    return ("declined", error.get("message")) if intent.status == "requires_payment_method" else None
