"""Keeps an invoice at Stripe for what remains of each of ours, and enters what is paid there."""

from collections import Counter
from datetime import datetime, timedelta

import stripe

from billing.accounts.repository import get_tenant
from billing.invoices.repository import change_state, get_invoice, get_invoice_locked
from billing.invoices.schemas import Invoice
from billing.invoices.settling import settle
from billing.ledger.schemas import Move
from billing.ledger.service import post, post_once
from billing.outbox.schemas import DeliveryError, Message
from billing.payments.api import PAGE, Attempt, StripeApi, created_since, tag_of, unless_missing
from billing.payments.customers import Customers
from billing.payments.items import Item, items_of, units_to_collect
from billing.payments.schemas import INVOICE_TAG, TENANT_TAG
from billing.payments.units import from_stripe
from billing.settings.service import get_settings
from billing.store.database import Database
from billing.store.transaction import Transaction

_LOOK_AGAIN_AFTER = timedelta(hours=6)  # in case a webhook never comes
_PAYABLE = ("open", "uncollectible")


class InvoiceMirror:
    def __init__(self, database: Database, api: StripeApi, customers: Customers) -> None:
        self._database = database
        self._stripe = api.v1
        self._customers = customers

    async def sync(self, message: Message) -> datetime | None:
        async with self._database.read() as tx:
            invoice = await get_invoice(tx, message.subject)
        attempt, remote = Attempt.at(message), await self._find(invoice)
        if (remote is None or remote.status == "draft") and units_to_collect(invoice):
            remote = await self._issue(invoice, remote or await self._draft(invoice, attempt), attempt)
        if remote and remote.status == "draft":
            await self._stripe.invoices.delete_async(remote.id)
        if remote and remote.status in _PAYABLE:
            remote = await self._lower(invoice, remote, attempt)
        async with self._database.write() as tx:
            invoice = await get_invoice_locked(tx, invoice.id)
            await _write_off_what_cannot_be_charged(
                tx, await _take_in(tx, invoice, remote) if remote else invoice
            )
        return tx.now + _LOOK_AGAIN_AFTER if remote and remote.status in _PAYABLE else None

    async def _find(self, invoice: Invoice) -> stripe.Invoice | None:
        since = created_since(invoice.created_at)
        for customer_id in await self._customers.known_ids(invoice.tenant_id):
            with unless_missing():
                recent = await self._stripe.invoices.list_async(
                    {"customer": customer_id, "created": {"gte": since}, "limit": PAGE}
                )
                async for remote in recent.auto_paging_iter():
                    if tag_of(remote, INVOICE_TAG) == invoice.id:
                        return remote
        return None

    async def _draft(self, invoice: Invoice, attempt: Attempt) -> stripe.Invoice:
        assert invoice.number
        assert invoice.finalized_at
        assert invoice.due_at
        async with self._database.read() as tx:
            tenant, settings = await get_tenant(tx, invoice.tenant_id), await get_settings(tx)
        params: stripe.params.InvoiceCreateParams = {
            "customer": await self._customers.up_to_date(tenant, attempt),
            "currency": invoice.currency.lower(),
            "number": invoice.number,  # Stripe takes each once, which is one more guard against a twin
            "effective_at": int(invoice.finalized_at.timestamp()),
            "collection_method": "charge_automatically",
            "automatic_tax": {"enabled": False},
            "discounts": "",  # not the customer's coupons
            "metadata": {INVOICE_TAG: invoice.id, TENANT_TAG: tenant.id},
        }
        if settings.stripe_collection == "send_invoice" and tenant.email:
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
        return await self._stripe.invoices.finalize_invoice_async(
            draft.id, {"auto_advance": True}, attempt.options("finalize", draft.id)
        )

    async def _fill(self, draft: stripe.Invoice, items: list[Item], attempt: Attempt) -> None:
        missing = Counter(items)
        present = await self._stripe.invoice_items.list_async({"invoice": draft.id, "limit": PAGE})
        for found in [one async for one in present.auto_paging_iter()]:
            if missing[item := Item(found.description or "", found.amount)]:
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
        """By what was paid another way, credited or voided here."""
        if invoice.status == "void":
            return await self._stripe.invoices.void_invoice_async(remote.id, {}, attempt.options("void"))
        excess = min(_asked_for(remote) - units_to_collect(invoice), remote.amount_remaining)
        if excess <= 0:
            return remote
        await self._stripe.credit_notes.create_async(
            {
                "invoice": remote.id,
                "amount": excess,
                "memo": "Already paid or credited",
                "email_type": "none",
            },
            attempt.options("lower", _asked_for(remote), excess),
        )
        return await self._stripe.invoices.retrieve_async(remote.id)


def _asked_for(remote: stripe.Invoice) -> int:
    """Not its `amount_due`, which includes what Stripe carries over between a customer's invoices."""
    return remote.total - remote.pre_payment_credit_notes_amount


async def _take_in(tx: Transaction, invoice: Invoice, remote: stripe.Invoice) -> Invoice:
    url = remote.hosted_invoice_url if remote.status in _PAYABLE else None
    invoice = await change_state(tx, invoice, payment_url=url)
    paid = from_stripe(_asked_for(remote), remote.currency)
    payment = Move("payment", paid, f"{invoice.number} {remote.id}")
    if remote.status == "paid" and await post_once(tx, invoice.tenant_id, payment):
        return await settle(tx, invoice, paid)
    return invoice


async def _write_off_what_cannot_be_charged(tx: Transaction, invoice: Invoice) -> None:
    if invoice.status == "finalized" and not units_to_collect(invoice):
        await post(tx, invoice.tenant_id, Move("write_off", invoice.amount_remaining, invoice.number))
        await settle(tx, invoice, invoice.amount_remaining)
