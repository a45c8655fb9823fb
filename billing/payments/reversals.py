"""Refunds and disputes, which take a payment back from the tenant's balance, and return it if they fail."""

from typing import Literal, NamedTuple

import stripe

from billing.accounts.repository import get_tenant_locked, tenants_with_ids
from billing.accounts.schemas import Tenant
from billing.alerts.repository import raise_alert
from billing.amounts import Amount
from billing.invoices.settling import apply_funds
from billing.ledger.books import lock_books
from billing.ledger.repository import entries_of_kinds
from billing.ledger.schemas import Move
from billing.ledger.service import post
from billing.outbox.schemas import DeliveryError, Message
from billing.payments.api import PAGE, StripeApi, tag_of
from billing.payments.schemas import TENANT_TAG
from billing.payments.top_ups import credit_if_paid
from billing.payments.units import from_stripe
from billing.store.database import Database
from billing.store.transaction import Transaction


class _Reversal(NamedTuple):
    kind: Literal["refund", "dispute"]
    source: stripe.Refund | stripe.Dispute
    is_in_effect: bool


class Reversals:
    def __init__(self, database: Database, api: StripeApi) -> None:
        self._database = database
        self._stripe = api.v1

    async def sync(self, message: Message) -> None:
        """Its subject is a PaymentIntent, which may be of something else that the operator sells."""
        paid_for = await self._paid_for(message.subject)
        async with self._database.read() as tx:
            owners = await tenants_with_ids(tx, [tag_of(paid_for, TENANT_TAG)] if paid_for else [])
        if not owners:
            return
        reversals = await self._reversals(message.subject)
        async with self._database.write() as tx:
            await lock_books(tx, owners[0].id)
            tenant = await get_tenant_locked(tx, owners[0].id)
            if isinstance(paid_for, stripe.checkout.Session):
                await credit_if_paid(tx, paid_for)  # whose own webhook may be yet to come
            for reversal in reversals:
                await _enter(tx, tenant, reversal)
            await apply_funds(tx, tenant.id)

    async def _paid_for(self, payment_id: str) -> stripe.checkout.Session | stripe.Invoice | None:
        for session in (await self._stripe.checkout.sessions.list_async({"payment_intent": payment_id})).data:
            return session
        payments = await self._stripe.invoice_payments.list_async(
            {"payment": {"type": "payment_intent", "payment_intent": payment_id}}
        )
        for payment in payments.data:
            return await self._stripe.invoices.retrieve_async(str(payment.invoice))
        return None

    async def _reversals(self, payment_id: str) -> list[_Reversal]:
        refunds = await self._stripe.refunds.list_async({"payment_intent": payment_id, "limit": PAGE})
        disputes = await self._stripe.disputes.list_async({"payment_intent": payment_id, "limit": PAGE})
        return [
            _Reversal("refund", one, one.status not in ("failed", "canceled"))
            async for one in refunds.auto_paging_iter()
        ] + [
            # By where the money is, which no list of statuses tells: an inquiry moves none.
            _Reversal("dispute", one, sum(move.amount for move in one.balance_transactions) < 0)
            async for one in disputes.auto_paging_iter()
        ]


async def _enter(tx: Transaction, tenant: Tenant, reversal: _Reversal) -> None:
    kind, source, is_in_effect = reversal
    if source.currency.upper() != tenant.currency:
        raise DeliveryError(f"{source.id} is in {source.currency.upper()}, not {tenant.currency}")
    entries = await entries_of_kinds(tx, tenant.id, [kind])
    earlier = [one.change for one in entries if (one.reference or "").partition(" ")[0] == source.id]
    wanted = -from_stripe(source.amount, source.currency) if is_in_effect else Amount()
    if change := wanted - Amount.sum(earlier):
        reference = f"{source.id} ({len(earlier) + 1})" if earlier else source.id
        await post(tx, tenant.id, Move(kind, change, reference))
        await raise_alert(
            tx, "payment.reversed", reference, tenant, kind=kind, stripe_id=source.id, balance_change=change
        )
