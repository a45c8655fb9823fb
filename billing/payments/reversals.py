"""Refunds and disputes, which take a payment back from the tenant's balance, and return it if they fail."""

from datetime import timedelta
from fractions import Fraction
from typing import Literal, NamedTuple

import stripe

from saltgate.billing.accounts.repository import get_tenant_locked, tenants_with_ids
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import rounded
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.periods import lock_invoicing
from saltgate.billing.invoices.settlements import apply_funds
from saltgate.billing.ledger.payments import PaymentEntry, enter_payment
from saltgate.billing.ledger.service import entries_of_kinds
from saltgate.billing.outbox.alerts import raise_alert
from saltgate.billing.outbox.messages import DeliveryError, OutboxMessage, enqueue
from saltgate.billing.payments.api import PAGE, StripeApi, created_since, tag_of
from saltgate.billing.payments.automatic.charging import credit_if_charged
from saltgate.billing.payments.automatic.service import stop
from saltgate.billing.payments.schemas import CHARGE_TAG, TENANT_TAG
from saltgate.billing.payments.top_ups import credit_if_paid, tax_of
from saltgate.billing.payments.units import from_stripe

_MAY_CHANGE_FOR = timedelta(days=180)  # a bank may take months to decide a dispute

_PaidFor = stripe.checkout.Session | stripe.Invoice | stripe.PaymentIntent


class _Reversal(NamedTuple):
    """A refund or dispute. `share` is how much of its amount the payer has back."""

    kind: Literal["refund", "dispute"]
    source: stripe.Refund | stripe.Dispute
    share: Fraction


class Reversals:
    def __init__(self, database: Database, api: StripeApi) -> None:
        self._database = database
        self._stripe = api.v1

    async def sync(self, message: OutboxMessage) -> None:
        """Enter a PaymentIntent's refunds and disputes, unless it is for something else that is sold."""
        paid_for = await self._paid_for(message.subject)
        async with self._database.read() as tx:
            owners = await tenants_with_ids(tx, [tag_of(paid_for, TENANT_TAG)] if paid_for else [])
        if not owners:
            return
        reversals = await self._reversals(message.subject)
        async with self._database.write() as tx:
            await lock_invoicing(tx, owners[0].id)
            tenant = await get_tenant_locked(tx, owners[0].id)
            if isinstance(paid_for, stripe.checkout.Session):
                await credit_if_paid(tx, paid_for)  # whose own webhook may be yet to come
            elif isinstance(paid_for, stripe.PaymentIntent):
                await credit_if_charged(tx, paid_for)
            for reversal in reversals:
                await _enter(tx, tenant, reversal, _credited_share(paid_for))
            await apply_funds(tx, tenant.id)

    async def look_for_missed(self) -> None:
        """Queue each payment with a recent refund or dispute, in case a webhook never came."""
        since = created_since(self._database.clock() - _MAY_CHANGE_FOR)
        refunds = await self._stripe.refunds.list_async({"created": {"gte": since}, "limit": PAGE})
        disputes = await self._stripe.disputes.list_async({"created": {"gte": since}, "limit": PAGE})
        payments = {one.payment_intent async for one in refunds.auto_paging_iter()}
        payments |= {one.payment_intent async for one in disputes.auto_paging_iter()}
        for payment_id in filter(None, payments):
            async with self._database.write() as tx:
                await enqueue(tx, "stripe_payment", str(payment_id), None)

    async def _paid_for(self, payment_id: str) -> _PaidFor | None:
        for session in (await self._stripe.checkout.sessions.list_async({"payment_intent": payment_id})).data:
            return session
        payments = await self._stripe.invoice_payments.list_async(
            {"payment": {"type": "payment_intent", "payment_intent": payment_id}}
        )
        for payment in payments.data:
            return await self._stripe.invoices.retrieve_async(str(payment.invoice))
        intent = await self._stripe.payment_intents.retrieve_async(payment_id)
        return intent if tag_of(intent, CHARGE_TAG) else None

    async def _reversals(self, payment_id: str) -> list[_Reversal]:
        refunds = await self._stripe.refunds.list_async({"payment_intent": payment_id, "limit": PAGE})
        disputes = await self._stripe.disputes.list_async({"payment_intent": payment_id, "limit": PAGE})
        return [
            _Reversal("refund", one, Fraction(one.status not in ("failed", "canceled")))
            async for one in refunds.auto_paging_iter()
        ] + [_Reversal("dispute", one, _withdrawn_share(one)) async for one in disputes.auto_paging_iter()]


def _withdrawn_share(dispute: stripe.Dispute) -> Fraction:
    """The share of a dispute that is withdrawn now, by its transfers, as no status tells that."""
    # They are in the account's currency, each at the rate of its day.
    units = [1 / Fraction(str(one.exchange_rate or 1)) for one in dispute.balance_transactions]
    moves = [one.amount * unit for one, unit in zip(dispute.balance_transactions, units, strict=True)]
    withdrawn, kept = -min(moves, default=Fraction()), -sum(moves, Fraction())
    is_all_back = kept < sum(units) / 2  # each was rounded to a unit
    return Fraction() if withdrawn <= 0 or is_all_back else kept / withdrawn


def _credited_share(paid_for: _PaidFor | None) -> Fraction:
    """The share of the payment that was credited. Tax never was, so it is not taken back."""
    if isinstance(paid_for, stripe.checkout.Session) and paid_for.amount_total:
        return 1 - Fraction(tax_of(paid_for), paid_for.amount_total)
    return Fraction(1)


async def _enter(tx: Transaction, tenant: Tenant, reversal: _Reversal, credited_share: Fraction) -> None:
    kind, source, share = reversal
    if source.currency.upper() != tenant.currency:
        raise DeliveryError(f"{source.id} is in {source.currency.upper()}, not {tenant.currency}")
    entries = await entries_of_kinds(tx, tenant.id, [kind])
    earlier = [one.change for one in entries if (one.reference or "").partition(" ")[0] == source.id]
    whole = from_stripe(source.amount, source.currency)
    wanted = -rounded(whole.fraction * share * credited_share, tenant.currency)
    if change := wanted - Amount.sum(earlier):
        reference = f"{source.id} ({len(earlier) + 1})" if earlier else source.id
        await enter_payment(tx, tenant.id, PaymentEntry(kind, change, reference, "stripe"))
        await raise_alert(
            tx, "payment.reversed", reference, tenant, kind=kind, stripe_id=source.id, balance_change=change
        )
        if change < Amount():  # or the card would be charged for what was just given back
            await stop(tx, tenant.id, "payment_reversed")
