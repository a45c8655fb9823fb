from typing import Any

from litestar import Request, Router, get, post
from litestar.params import FromPath, FromQuery, JSONBody
from msgspec import UNSET

from saltgate.billing.core.store.transaction import Page
from saltgate.billing.invoices import credit_notes, reversing, settling
from saltgate.billing.invoices.schemas import CreditNote, Invoice, NewCreditNote, NewPayment
from saltgate.billing.ledger import payments, promotions
from saltgate.billing.ledger.payments import Payment, PaymentFilter, PaymentKind, PaymentMethod
from saltgate.billing.ledger.promotions import NewPromotion, Promotion
from saltgate.billing.ledger.schemas import LedgerEntry, NewCredit, NewReversal, NewWriteOff
from saltgate.billing.payments.schemas import NewTopUp, TopUp
from saltgate.gateway.admin import auto_top_up
from saltgate.gateway.admin.scope import Actor, Db, OneTenant, TenantScope, Warnings
from saltgate.gateway.http.access import NEEDS_DATABASE, OPEN_WHEN_OVERDUE, PUBLIC
from saltgate.gateway.http.capacity import public_body_of
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices


class InvoiceAfterPayment(Invoice, frozen=True, kw_only=True):
    """An invoice. A warning of the kind "repeated" says that no payment was entered."""

    warnings: Warnings = UNSET


class IssuedCreditNote(CreditNote, frozen=True):
    """A credit note. A warning of the kind "repeated" says that it was there before."""

    warnings: Warnings = UNSET


class PostedEntry(LedgerEntry, frozen=True):
    """An entry. A warning of the kind "repeated" says that it was there before."""

    warnings: Warnings = UNSET


class SavedPromotion(Promotion, frozen=True):
    """A promotion. A warning of the kind "repeated" says that it was there before."""

    warnings: Warnings = UNSET


class Reversal(Payment, frozen=True, kw_only=True):
    """The entry that reverses a payment, with `warnings` if that suspends the tenant."""

    warnings: Warnings = UNSET


@get("/payments")
async def list_payments(
    services: InjectedServices,
    page: InjectedPage,
    tenant_scope: TenantScope,
    month: FromQuery[str | None] = None,
    kind: FromQuery[PaymentKind | None] = None,
    method: FromQuery[PaymentMethod | None] = None,
    invoice_id: FromQuery[str | None] = None,
) -> Page[Payment]:
    """List payments, credits, refunds, disputes and their reversals. Write-offs are listed only by `kind`."""
    async with services.database.read() as tx:
        which = await PaymentFilter(tenant_scope, kind, method, invoice_id).in_month(tx, month)
        return await payments.list_payments(tx, page, which)


@get("/payments/{payment_id:str}")
async def get_payment(db: Db, tenant_scope: TenantScope, payment_id: FromPath[str]) -> Payment:
    return await db.read(payments.get_payment, payment_id, tenant_id=tenant_scope)


@post("/invoices/{invoice_id:str}/pay", status_code=200)
async def pay_invoice(db: Db, invoice_id: FromPath[str], data: JSONBody[NewPayment]) -> InvoiceAfterPayment:
    """Enter a payment that came another way than through Stripe."""
    return await db.change_with_warnings(InvoiceAfterPayment, settling.pay_invoice, invoice_id, data)


@post("/invoices/{invoice_id:str}/credit-notes")
async def create_credit_note(
    db: Db, invoice_id: FromPath[str], data: JSONBody[NewCreditNote]
) -> IssuedCreditNote:
    return await db.change_with_warnings(IssuedCreditNote, credit_notes.create_credit_note, invoice_id, data)


@post("/tenants/{tenant_id:str}/credits")
async def add_credit(db: Db, tenant_id: FromPath[str], data: JSONBody[NewCredit]) -> PostedEntry:
    """Add money to the balance. The same `reference` again returns the first entry, and adds nothing."""
    return await db.change_with_warnings(PostedEntry, settling.credit_tenant, tenant_id, data)


@post("/tenants/{tenant_id:str}/write-offs")
async def write_off_debt(db: Db, tenant_id: FromPath[str], data: JSONBody[NewWriteOff]) -> PostedEntry:
    """Give up what the tenant owes, or part of it. The same `reference` again returns the first entry."""
    return await db.change_with_warnings(PostedEntry, settling.write_off, tenant_id, data)


@post("/tenants/{tenant_id:str}/promotions")
async def add_promotion(db: Db, tenant_id: FromPath[str], data: JSONBody[NewPromotion]) -> SavedPromotion:
    """Give credit that pays for usage before any other does, until it expires."""
    return await db.change_with_warnings(SavedPromotion, promotions.add_promotion, tenant_id, data)


@post("/payments/{payment_id:str}/reverse")
async def reverse_payment(db: Db, payment_id: FromPath[str], data: JSONBody[NewReversal]) -> Reversal:
    """Reverse a mistaken payment, credit or write-off. What it had paid is owed again."""
    return await db.change_with_warnings(Reversal, reversing.reverse_payment, payment_id, data)


@post("/credit-notes/{credit_note_id:str}/reverse")
async def reverse_credit_note(
    db: Db, credit_note_id: FromPath[str], data: JSONBody[NewReversal]
) -> IssuedCreditNote:
    """Cancel a mistaken credit note, with a new one for the opposite amounts."""
    return await db.change_with_warnings(
        IssuedCreditNote, credit_notes.reverse_credit_note, credit_note_id, data
    )


@post("/promotions/{promotion_id:str}/reverse", status_code=200)
async def reverse_promotion(
    db: Db, promotion_id: FromPath[str], data: JSONBody[NewReversal]
) -> SavedPromotion:
    """Take back all of a mistaken promotion that is on no draft or invoice."""
    return await db.change_with_warnings(SavedPromotion, reversing.reverse_promotion, promotion_id, data)


@post("/tenants/{tenant_id:str}/top-ups")
async def start_top_up(
    services: InjectedServices, actor: Actor, tenant_id: FromPath[str], data: JSONBody[NewTopUp]
) -> TopUp:
    return await services.billing_jobs.payments.start_top_up(tenant_id, data, actor)


@post("/top-ups", opt=OPEN_WHEN_OVERDUE)
async def start_own_top_up(
    services: InjectedServices, actor: Actor, tenant_scope: OneTenant, data: JSONBody[NewTopUp]
) -> TopUp:
    return await services.billing_jobs.payments.start_top_up(tenant_scope, data, actor)


@post(
    "/webhooks/stripe",
    status_code=204,
    opt={**PUBLIC, **NEEDS_DATABASE, **public_body_of(2**20)},
    tags=["Payments"],
)
async def receive_stripe_event(services: InjectedServices, request: Request[Any, Any, Any]) -> None:
    """Receive a webhook from Stripe. It needs no key: Stripe's signature is the proof."""
    signature = request.headers.get("stripe-signature", "")
    await services.billing_jobs.payments.receive_webhook(await request.body(), signature)


_views = Router("/", route_handlers=[list_payments, get_payment], opt=OPEN_WHEN_OVERDUE)
account_router = Router("/", route_handlers=[_views, start_own_top_up, auto_top_up.account_router])
operator_router = Router(
    "/",
    route_handlers=[
        *(_views, pay_invoice, create_credit_note, add_credit, write_off_debt, add_promotion, start_top_up),
        *(reverse_payment, reverse_credit_note, reverse_promotion, auto_top_up.operator_router),
    ],
    tags=["Payments"],
)
