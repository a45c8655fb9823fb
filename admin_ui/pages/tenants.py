from collections.abc import Sequence

from saltgate.admin_ui.access import EVERYONE, OPERATOR_BILLING, OPERATOR_OWNERS, OPERATORS, PAYERS
from saltgate.admin_ui.formats import exact_text
from saltgate.admin_ui.forms.fields import Choice, Email, Field, Money, Paragraph
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import CURRENCY, distinct_labels, limit_fields
from saltgate.admin_ui.tenant_outcomes import outcome_of, plan_text
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts import repository
from saltgate.billing.accounts.plans import all_plans, get_plan
from saltgate.billing.accounts.schemas import NewTenant, Tenant, TenantChange
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.accounts.suspension import set_suspended
from saltgate.billing.core.amounts import Amount
from saltgate.billing.invoices.owed import amount_owed
from saltgate.billing.invoices.reservations import reservation_uses
from saltgate.billing.metering.budgets import budget_uses
from saltgate.billing.metering.spending import Total, read_monthly_spending, spent_in
from saltgate.billing.operations import tenants
from saltgate.billing.users.repository import list_users

_NAME = Field("name", "Name", required=True, is_wide=True)
_BILLING = Choice(
    "billing",
    "Billing",
    options={"postpaid": "Postpaid: invoiced monthly", "prepaid": "Prepaid: stops at zero"},
    required=True,
)
_BUYER = [
    Field("legal_name", "Legal name", "If it differs from the name."),
    Paragraph("address", "Address", is_wide=True),
    Field("tax_id", "Tax ID"),
    Field("purchase_order", "Purchase order", "Its number."),
]
_ON_INVOICES: list[Field | str] = [
    "On its invoices",
    *_BUYER,
    Email("email", "Billing email"),
    Money("tax_percent", "Tax rate", unit="%"),
]
_ELSEWHERE: list[Field | str] = [
    "In other systems",
    Field("external_id", "External id", "Its id in your own records. No two tenants have the same."),
    Field("stripe_customer_id", "Stripe customer", "The id of one that exists. Empty makes a new one."),
]


@view("/tenants", OPERATORS)
async def list_tenants(visit: Visit) -> Page:
    async with visit.read() as tx:
        page = await repository.search_tenants(tx, visit.query.get("q", "").strip(), visit.page_request)
        month = (await get_calendar(tx)).month_of(tx.now).name
        spending = await read_monthly_spending(tx, month=month)
        plans = {plan.id: plan.name for plan in await all_plans(tx)}
    spent = {tenant.id: spending.get(Total(month, tenant.id), Amount()) for tenant in page.data}
    return visit.show("tenants.html", page=page, spent=spent, plans=plans, month=month)


@view("/tenants/{tenant_id}", EVERYONE)
async def show_tenant(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        tenant = await repository.get_tenant(tx, tenant_id)
        plan = await get_plan(tx, tenant.plan_id) if tenant.plan_id else None
        month = (await get_calendar(tx)).month_of(tx.now)
        spent = await spent_in(tx, month.name, tenant.id)
        reservations, budgets = await reservation_uses(tx, tenant.id), await budget_uses(tx, tenant)
    return visit.show(
        "tenant.html",
        tenant=tenant,
        plan=plan,
        reservations=reservations,
        budgets=budgets,
        month=month,
        spent=spent,
    )


@form_view("/tenants/new", OPERATOR_BILLING)
async def new_tenant(visit: Visit) -> Page:
    form = Form(
        "New tenant",
        [_NAME, _BILLING, CURRENCY, *await _terms(visit, None), *_ON_INVOICES, *_ELSEWHERE],
        submit="Create tenant",
        back="/tenants",
        intro="Only the name is needed now. All but the currency can be changed later.",
        initial={"currency": "USD"},
    )

    def created(tenant: Tenant) -> Page:
        notice = f"Tenant created: {tenant.name}. It needs a key before it can send requests."
        return visit.go(f"/tenants/{tenant.id}/keys", notice)

    return await visit.save(
        form,
        lambda tx: tenants.create_tenant(tx, form.new(NewTenant)),
        created,
        check=lambda: _check_customer(visit, form.new(NewTenant).stripe_customer_id),
    )


@form_view("/tenants/{tenant_id}/edit", OPERATOR_BILLING)
async def edit_tenant(visit: Visit, tenant_id: str) -> Page:
    tenant = await visit.tenant(tenant_id)
    parts = [_NAME, _BILLING, *await _terms(visit, tenant), *_ON_INVOICES, *_ELSEWHERE]
    return await _update(visit, tenant, f"Edit {tenant.name}", parts, "")


@form_view("/tenants/{tenant_id}/billing-details", PAYERS)
async def edit_billing_details(visit: Visit, tenant_id: str) -> Page:
    """What a tenant may change of its invoices. It cannot have them mailed to a stranger."""
    async with visit.read() as tx:
        tenant, users = await repository.get_tenant(tx, tenant_id), await list_users(tx, tenant_id)
    addresses = filter(None, [tenant.email, *(one.email for one in users if one.joined_at)])
    email = Choice(
        "email",
        "Billing email",
        "That of a user who has joined.",
        options={one: one for one in addresses},
        blank="" if tenant.email else "None",
        required=bool(tenant.email),  # Stripe sends invoices there
    )
    intro = "They are printed on invoices from now on. Those that are issued stay as they are."
    return await _update(visit, tenant, f"Billing details of {tenant.name}", [*_BUYER, email], intro)


@form_view("/tenants/{tenant_id}/limits", OPERATOR_OWNERS)
async def edit_limits(visit: Visit, tenant_id: str) -> Page:
    tenant = await visit.tenant(tenant_id)
    parts = limit_fields(tenant.currency, visit.gateway.models, tenant.limits)
    intro = "An empty field is the plan's limit, or else none."
    return await _update(visit, tenant, f"Limits of {tenant.name}", parts, intro)


@form_view("/tenants/{tenant_id}/suspend", OPERATOR_OWNERS)
async def suspend(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        tenant = await repository.get_tenant(tx, tenant_id)
        keys = len(await repository.live_keys(tx, tenant_id=tenant.id))
        plan = await get_plan(tx, tenant.plan_id) if tenant.plan_id else None
    intro = (
        f"All keys of {tenant.name}, of which it has {keys}, are refused until you resume it. Running "
        "requests finish, and its portal stays open."
    )
    if plan:
        intro += f" It is still billed for the plan {plan_text(plan)}."
    form = Form(
        f"Suspend {tenant.name}", submit="Suspend", intro=intro, is_dangerous=True, back=_home(tenant)
    )
    notice = f"{tenant.name} is suspended."
    if tenant.suspension_cause == "operator":
        notice = f"{tenant.name} was suspended already."
    return await visit.save(form, lambda tx: set_suspended(tx, tenant.id, suspended=True), notice)


@form_view("/tenants/{tenant_id}/resume", OPERATOR_OWNERS)
async def resume(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        tenant, owed = await repository.get_tenant(tx, tenant_id), await amount_owed(tx, tenant_id)
    intro = f"The keys of {tenant.name} work again at once."
    if owed.overdue:
        intro += f" It is still overdue with {exact_text(owed.overdue, tenant.currency)}."
    if tenant.suspension_cause == "overdue":
        intro += " The invoices that suspended it will not do so again."
    form = Form(f"Resume {tenant.name}", submit="Resume", intro=intro, back=_home(tenant))
    notice = f"{tenant.name} is resumed." if tenant.suspended_at else f"{tenant.name} was not suspended."
    return await visit.save(form, lambda tx: set_suspended(tx, tenant.id, suspended=False), notice)


async def _update(visit: Visit, tenant: Tenant, title: str, parts: Sequence[Field | str], intro: str) -> Page:
    form = Form(title, parts, intro=intro, initial=tenant, back=_home(tenant))
    async with visit.read() as tx:
        plans = {plan.id: plan for plan in await all_plans(tx)}

    return await visit.save(
        form,
        lambda tx: tenants.update_tenant(tx, tenant.id, form.change(TenantChange)),
        lambda changed: form.saved(changed.name),
        check=lambda: _check_customer(visit, form.change(TenantChange).stripe_customer_id or None),
        confirm=lambda changed: outcome_of(tenant, changed, plans),
    )


def _home(tenant: Tenant) -> str:
    return f"/tenants/{tenant.id}"


async def _check_customer(visit: Visit, customer_id: str | None) -> None:
    if (jobs := visit.gateway.billing_jobs).takes_payments:
        await jobs.payments.check_customer(customer_id)


async def _terms(visit: Visit, tenant: Tenant | None) -> list[Field]:
    async with visit.read() as tx:
        plans = await all_plans(tx)
    offered = {
        plan.id: f"{plan.name} ({plan.currency})"
        for plan in plans
        if (tenant and plan.id == tenant.plan_id)
        or not (plan.archived or (tenant and plan.currency != tenant.currency))
    }
    unit = tenant.currency if tenant else ""
    labels = distinct_labels(offered)
    return [
        Choice("plan_id", "Plan", options=labels, blank="None: pay as you go", is_wide=not tenant),
        Money("credit_limit", "Credit limit", "The most that a postpaid tenant may owe.", unit=unit),
        Money("low_balance", "Low balance alert", "Raised when it has this much left to spend.", unit=unit),
    ]
