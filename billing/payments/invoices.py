"""Keeps an invoice at Stripe for what remains of each of ours, and enters what is paid there."""

from collections import Counter
from datetime import datetime, timedelta

import stripe

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.repository import change_state, get_invoice, get_invoice_locked
from saltgate.billing.invoices.schemas import Invoice
from saltgate.billing.invoices.settling import settle
from saltgate.billing.ledger.schemas import NewEntry
from saltgate.billing.ledger.service import post_once
from saltgate.billing.outbox.messages import DeliveryError, OutboxMessage
from saltgate.billing.payments.api import PAGE, Attempt, StripeApi, created_since, tag_of, unless_missing
from saltgate.billing.payments.customers import Customers, email_of
from saltgate.billing.payments.items import ALREADY_PAID, StripeItem, items_of, units_to_collect
from saltgate.billing.payments.schemas import INVOICE_TAG, TENANT_TAG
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
        attempt, remote = Attempt.at(message), await self._find(invoice)
        if (remote is None or remote.status == "draft") and units_to_collect(invoice):
            remote = await self._issue(invoice, remote or await self._draft(invoice, attempt), attempt)
        if remote and remote.status == "draft":
            await self._stripe.invoices.delete_async(remote.id)
        if remote and remote.status in _PAYABLE:
            remote = await self._lower(invoice, remote, attempt)
        if remote is None:
            return None
        async with self._database.write() as tx:
            await _record_remote_state(tx, await get_invoice_locked(tx, invoice.id), remote)
        return tx.now + _LOOK_AGAIN_AFTER if remote.status in _PAYABLE else None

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
        customer = await self._customers.up_to_date(tenant, attempt)
        params: stripe.params.InvoiceCreateParams = {
            "customer": customer.id,
            "currency": invoice.currency.lower(),
            "number": invoice.number,  # Stripe takes each once, which is one more guard against a twin
            "effective_at": int(invoice.finalized_at.timestamp()),
            "collection_method": "charge_automatically",
            "automatic_tax": {"enabled": False},
            "discounts": "",  # not the customer's coupons
            "metadata": {INVOICE_TAG: invoice.id, TENANT_TAG: tenant.id},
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
        return await self._stripe.invoices.finalize_invoice_async(
            draft.id, {"auto_advance": True}, attempt.options("finalize", draft.id)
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
            return await self._stripe.invoices.void_invoice_async(remote.id, {}, attempt.options("void"))
        excess = min(_asked_for(remote) - units_to_collect(invoice), remote.amount_remaining)
        if excess <= 0:
            return remote
        await self._stripe.credit_notes.create_async(
            {"invoice": remote.id, "amount": excess, "memo": ALREADY_PAID, "email_type": "none"},
            attempt.options("lower", _asked_for(remote), excess),
        )
        return await self._stripe.invoices.retrieve_async(remote.id)


def _asked_for(remote: stripe.Invoice) -> int:
    """The total less credit notes. Stripe's `amount_due` also has what it carries over between invoices."""
    return remote.total - remote.pre_payment_credit_notes_amount


async def _record_remote_state(tx: Transaction, invoice: Invoice, remote: stripe.Invoice) -> None:
    url = remote.hosted_invoice_url if remote.status in _PAYABLE else None
    invoice = await change_state(tx, invoice, payment_url=url)
    paid = from_stripe(_asked_for(remote), remote.currency)
    payment = NewEntry("payment", paid, f"{invoice.number} {remote.id}")
    if remote.status == "paid" and await post_once(tx, invoice.tenant_id, payment):
        await settle(tx, invoice, paid)
