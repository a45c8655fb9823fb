"""Keeps an invoice at Stripe for what remains of each of ours, and enters what is paid there."""

from collections import Counter
from datetime import datetime, timedelta

import stripe

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.funds import Source
from saltgate.billing.invoices.repository import change_state, get_invoice, get_invoice_locked
from saltgate.billing.invoices.schemas import Invoice
from saltgate.billing.invoices.settlements import settle
from saltgate.billing.ledger.payments import PaymentEntry, enter_payment, payments_of
from saltgate.billing.outbox.messages import DeliveryError, OutboxMessage
from saltgate.billing.payments.api import PAGE, Attempt, StripeApi, created_since, tag_of, unless_missing
from saltgate.billing.payments.customers import Customers, email_of
from saltgate.billing.payments.items import ALREADY_PAID, StripeItem, items_of, units_to_collect
from saltgate.billing.payments.schemas import COPY_TAG, INVOICE_TAG, TENANT_TAG
from saltgate.billing.payments.units import from_stripe

_LOOK_AGAIN_AFTER = timedelta(hours=6)  # in case a webhook never comes
_PAYABLE = ("open", "uncollectible")


class StripeInvoices:
    def __init__(self, database: Database, api: StripeApi, customers: Customers) -> None:
        self._database = database
        self._stripe = api.v1
        self._customers = customers

    async def sync(self, message: OutboxMessage) -> datetime | None:
        async with self._database.read() as tx:
            invoice = await get_invoice(tx, message.subject)
        attempt, copies = Attempt.at(message), await self._copies(invoice)
        if paid := [one for one in copies if one.status == "paid"]:
            async with self._database.write() as tx:
                invoice = await _enter_payments(tx, invoice.id, paid)
        if not (remote := await self._current_copy(invoice, copies, attempt)):
            return None
        if remote.status in _PAYABLE:
            remote = await self._lower(invoice, remote, attempt)
        async with self._database.write() as tx:
            invoice = await _enter_payments(tx, invoice.id, [remote] if remote.status == "paid" else [])
            url = remote.hosted_invoice_url if remote.status in _PAYABLE else None
            await change_state(tx, invoice, payment_url=url)
        return tx.now + _LOOK_AGAIN_AFTER if remote.status in _PAYABLE else None

    async def _copies(self, invoice: Invoice) -> list[stripe.Invoice]:
        """The invoice's copies, oldest first. It has several only after a reversal."""
        since, copies = created_since(invoice.created_at), {}
        for customer_id in await self._customers.known_ids(invoice.tenant_id):
            with unless_missing():
                recent = await self._stripe.invoices.list_async(
                    {"customer": customer_id, "created": {"gte": since}, "limit": PAGE}
                )
                async for remote in recent.auto_paging_iter():
                    if tag_of(remote, INVOICE_TAG) == invoice.id:
                        copies[int(tag_of(remote, COPY_TAG) or 1)] = remote
        return [copies[number] for number in sorted(copies)]

    async def _current_copy(
        self, invoice: Invoice, copies: list[stripe.Invoice], attempt: Attempt
    ) -> stripe.Invoice | None:
        """A copy that asks for at least what remains. Stripe cannot raise one, so a new one replaces it."""
        draft = copies.pop() if copies and copies[-1].status == "draft" else None
        last = copies[-1] if copies else None
        if not units_to_collect(invoice):
            if draft:
                await self._stripe.invoices.delete_async(draft.id)
            return last
        if not draft and last and not _asks_too_little(last, invoice):
            return last
        # The draft comes first: a void copy with none after it is one that the operator voided at Stripe.
        draft = draft or await self._draft(invoice, len(copies) + 1, attempt)
        if last and last.status in _PAYABLE:
            await self._void(last, attempt)
        return await self._issue(invoice, draft, attempt)

    async def _draft(self, invoice: Invoice, copy: int, attempt: Attempt) -> stripe.Invoice:
        assert invoice.number
        assert invoice.finalized_at
        assert invoice.due_at
        async with self._database.read() as tx:
            tenant, settings = await get_tenant(tx, invoice.tenant_id), await get_settings(tx)
        customer = await self._customers.up_to_date(tenant, attempt)
        params: stripe.params.InvoiceCreateParams = {
            "customer": customer.id,
            "currency": invoice.currency.lower(),
            # Stripe takes each number once, which is one more guard against a twin.
            "number": invoice.number if copy == 1 else f"{invoice.number}-{copy}",
            "effective_at": int(invoice.finalized_at.timestamp()),
            "collection_method": "charge_automatically",
            "automatic_tax": {"enabled": False},
            "discounts": "",  # not the customer's coupons
            "metadata": {INVOICE_TAG: invoice.id, TENANT_TAG: tenant.id, COPY_TAG: str(copy)},
        }
        if invoice.purchase_order:
            params["custom_fields"] = [{"name": "Purchase order", "value": invoice.purchase_order}]
        address = email_of(customer) if tenant.stripe_customer_id else tenant.email
        if settings.stripe_collection == "send_invoice" and address:
            params["collection_method"] = "send_invoice"
            params["days_until_due"] = max((invoice.due_at.date() - tx.now.date()).days, 1)
        return await self._stripe.invoices.create_async(params, attempt.options("draft", params))

    async def _issue(self, invoice: Invoice, draft: stripe.Invoice, attempt: Attempt) -> stripe.Invoice:
        await self._fill(draft, items_of(invoice), attempt)
        total = (await self._stripe.invoices.retrieve_async(draft.id)).total
        if total != (wanted := units_to_collect(invoice)):
            raise DeliveryError(
                f"Stripe's draft {draft.id} comes to {total}, not {wanted}, so it stays a draft", refused=True
            )
        # After a reversal the right amount is often entered next, so Stripe must not charge a card meanwhile.
        collects = not any(one.at and one.amount < Amount() for one in invoice.settlements)
        return await self._stripe.invoices.finalize_invoice_async(
            draft.id, {"auto_advance": collects}, attempt.options("finalize", draft.id, collects)
        )

    async def _fill(self, draft: stripe.Invoice, items: list[StripeItem], attempt: Attempt) -> None:
        missing = Counter(items)
        present = await self._stripe.invoice_items.list_async({"invoice": draft.id, "limit": PAGE})
        for found in [one async for one in present.auto_paging_iter()]:
            if missing[item := StripeItem(found.description or "", found.amount)]:
                missing[item] -= 1
            else:
                await self._stripe.invoice_items.delete_async(found.id)
        for item, count in missing.items():
            params: stripe.params.InvoiceItemCreateParams = {
                "invoice": draft.id,
                "customer": str(draft.customer),
                "currency": draft.currency,
                "amount": item.units,
                "description": item.description,
                "discountable": False,
            }
            for twins_left in range(count, 0, -1):
                await self._stripe.invoice_items.create_async(params, attempt.options(params, twins_left))

    async def _lower(self, invoice: Invoice, remote: stripe.Invoice, attempt: Attempt) -> stripe.Invoice:
        """Lower Stripe's invoice by what was paid another way or credited here, or void it with ours."""
        if invoice.status == "void":
            return await self._void(remote, attempt)
        excess = min(_asked_for(remote) - units_to_collect(invoice), remote.amount_remaining)
        if excess <= 0:
            return remote
        await self._stripe.credit_notes.create_async(
            {"invoice": remote.id, "amount": excess, "memo": ALREADY_PAID, "email_type": "none"},
            attempt.options("lower", remote.id, _asked_for(remote), excess),
        )
        return await self._stripe.invoices.retrieve_async(remote.id)

    async def _void(self, remote: stripe.Invoice, attempt: Attempt) -> stripe.Invoice:
        return await self._stripe.invoices.void_invoice_async(
            remote.id, {}, attempt.options("void", remote.id)
        )


def _asks_too_little(remote: stripe.Invoice, invoice: Invoice) -> bool:
    return remote.status == "paid" or (
        remote.status in _PAYABLE and _asked_for(remote) < units_to_collect(invoice)
    )


def _asked_for(remote: stripe.Invoice) -> int:
    """The total less credit notes. Stripe's `amount_due` also has what it carries over between invoices."""
    return remote.total - remote.pre_payment_credit_notes_amount


async def _enter_payments(tx: Transaction, invoice_id: str, paid: list[stripe.Invoice]) -> Invoice:
    """Enter what was paid for each of these copies, once, and return the invoice as it then is."""
    invoice = await get_invoice_locked(tx, invoice_id)
    for remote in paid:
        amount = from_stripe(_asked_for(remote), remote.currency)
        if amount and not await payments_of(tx, invoice.tenant_id, method="stripe", reference=remote.id):
            entry = PaymentEntry("payment", amount, remote.id, "stripe", invoice.id, invoice.number)
            payment = await enter_payment(tx, invoice.tenant_id, entry)
            invoice = await settle(tx, invoice, Source.of_payment(payment))
    return invoice
