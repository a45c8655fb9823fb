"""A tenant's money: what it owes, its ledger, credit, promotions, top-ups and write-offs."""

from typing import Any

from saltgate.admin_ui.access import EVERYONE, OPERATOR_BILLING, PAYERS
from saltgate.admin_ui.formats import exact_text
from saltgate.admin_ui.forms.fields import Choice, Field, Moment, Money
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import new_reference, reference_field
from saltgate.admin_ui.pages.money_forms import Deed, reversal_form, save_money
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.invoices.owed import amount_owed
from saltgate.billing.invoices.promotions import list_promotions, owed_by
from saltgate.billing.invoices.reversing import reverse_promotion
from saltgate.billing.invoices.settling import credit_tenant, write_off
from saltgate.billing.ledger.promotions import NewPromotion, Promotion, add_promotion, get_promotion
from saltgate.billing.ledger.schemas import NewCredit, NewReversal, NewWriteOff
from saltgate.billing.ledger.service import list_entries
from saltgate.billing.payments.automatic.schemas import NewCard
from saltgate.billing.payments.automatic.service import get_auto_top_up
from saltgate.billing.payments.schemas import NewTopUp


@view("/tenants/{tenant_id}/balance", EVERYONE)
async def show_balance(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        tenant = await get_tenant(tx, tenant_id)
        return visit.show(
            "balance.html",
            tenant=tenant,
            owed=await amount_owed(tx, tenant_id),
            can_write_off=bool(await owed_by(tx, tenant)),
            automatic=await get_auto_top_up(tx, tenant_id),
            promotions=await list_promotions(tx, tenant_id),
            page=await list_entries(
                tx, tenant_id, visit.page_request, with_usage=bool(visit.query.get("usage"))
            ),
        )


@form_view("/tenants/{tenant_id}/credit", OPERATOR_BILLING)
async def add_credit(visit: Visit, tenant_id: str) -> Page:
    intro = (
        "For money that you have received. It pays open invoices first, and the rest stays on the balance."
    )
    fields = [reference_field("Such as the transfer's.")]
    tenant = await visit.tenant(tenant_id)
    form = _form(visit, tenant, "Add credit", fields, intro=intro, submit="Add credit")
    return await save_money(
        visit,
        form,
        tenant,
        lambda tx: credit_tenant(tx, tenant_id, form.new(NewCredit)),
        lambda entry: Deed("adds", "Added", f"a credit of {exact_text(entry.amount, entry.currency)}"),
    )


@form_view("/tenants/{tenant_id}/write-off", OPERATOR_BILLING)
async def write_off_debt(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        tenant = await get_tenant(tx, tenant_id)
        owed = exact_text(await owed_by(tx, tenant), tenant.currency)
    intro = (
        f"Up to {owed} can be written off: what {tenant.name} owes, without the fees and discounts "
        "of its next invoice. It is at your expense, and lowers open invoices first."
    )
    fields = [reference_field("Such as the ticket's number.")]
    form = _form(visit, tenant, "Write off", fields, intro=intro, submit="Write off", is_dangerous=True)
    return await save_money(
        visit,
        form,
        tenant,
        lambda tx: write_off(tx, tenant_id, form.new(NewWriteOff)),
        lambda entry: Deed("writes off", "Wrote off", exact_text(entry.amount, entry.currency)),
    )


@form_view("/tenants/{tenant_id}/promotion", OPERATOR_BILLING)
async def give_promotion(visit: Visit, tenant_id: str) -> Page:
    fields = [
        Moment("expires_at", "Expires", f"In {visit.zone.key}.", zone=visit.zone, required=True),
        reference_field("Such as the campaign's name."),
    ]
    intro = "It pays for usage before any other money does. What is left when it expires is taken back."
    tenant = await visit.tenant(tenant_id)
    form = _form(visit, tenant, "Give promotional credit", fields, intro=intro, submit="Give credit")

    def deed(promotion: Promotion) -> Deed:
        amount, end = (
            exact_text(promotion.amount, tenant.currency),
            promotion.expires_at.astimezone(visit.zone),
        )
        return Deed("adds", "Added", f"{amount} of promotional credit, until {end.day} {end:%b %Y, %H:%M},")

    return await save_money(
        visit, form, tenant, lambda tx: add_promotion(tx, tenant_id, form.new(NewPromotion)), deed
    )


@form_view("/promotions/{promotion_id}/reverse", OPERATOR_BILLING)
async def take_back_promotion(visit: Visit, promotion_id: str) -> Page:
    async with visit.read() as tx:
        promotion = await get_promotion(tx, promotion_id)
        tenant = await get_tenant(tx, promotion.tenant_id)
    form = reversal_form(
        tenant,
        f"{exact_text(promotion.amount, tenant.currency)} of promotional credit",
        f"/tenants/{tenant.id}/balance",
        "It leaves the balance, and the tenant pays for all usage that is on no invoice yet.",
    )

    def deed(after: Promotion) -> Deed:
        taken = (after.expired or Amount()) - (promotion.expired or Amount())
        return Deed("takes back", "Took back", f"{exact_text(taken, tenant.currency)} of promotional credit")

    return await save_money(
        visit, form, tenant, lambda tx: reverse_promotion(tx, promotion.id, form.new(NewReversal)), deed
    )


@form_view("/tenants/{tenant_id}/top-up", PAYERS)
async def top_up(visit: Visit, tenant_id: str) -> Page:
    intro = "You pay at Stripe. The balance rises once the payment has gone through."
    hint = "A saved card replaces any other. It is charged only while you have automatic top-up turned on."
    options = {True: "Save it for automatic top-up"}
    fields: list[Field] = [Choice("save_card", "Card", hint, options=options, blank="Do not save it")]
    fields = fields if visit.own_tenant_id else []  # no operator can consent for a tenant
    form = _form(visit, await visit.tenant(tenant_id), "Top up", fields, intro=intro, submit="Continue")

    async def act() -> Page:
        back = visit.browser.origin + visit.url(form.back)
        payments, urls = (
            visit.gateway.billing_jobs.payments,
            {"success_url": f"{back}?paid=1", "cancel_url": back},
        )
        started = await (
            payments.start_saving_card(tenant_id, form.new(NewCard, **urls), visit.user.actor)
            if form.values.pop("save_card", None)
            else payments.start_top_up(tenant_id, form.new(NewTopUp, **urls), visit.user.actor)
        )
        # A link, because the content security policy lets no form lead to another site.
        return visit.show("top_up.html", form=form, top_up=started)

    return await visit.submit(form, act)


def _form(visit: Visit, tenant: Tenant, title: str, fields: list[Field], **options: Any) -> Form:
    return Form(
        title if visit.own_tenant_id else f"{title}: {tenant.name}",
        [Money("amount", "Amount", required=True, unit=tenant.currency), *fields],
        back=f"/tenants/{tenant.id}/balance",
        initial=new_reference(),
        **options,
    )
