from collections.abc import Sequence

from admin_ui.access import EVERYONE, OPERATOR_BILLING, OPERATOR_OWNERS, OPERATORS
from admin_ui.forms.fields import Choice, Email, Field, Money, Paragraph
from admin_ui.forms.form import Form
from admin_ui.forms.shared import CURRENCY, limit_fields, told_apart
from admin_ui.views import form_view, view
from admin_ui.visit import Page, Visit
from billing.accounts import repository, tenants
from billing.accounts.schemas import NewTenant, Tenant, TenantChange
from billing.amounts import Amount
from billing.metering.spending import Total, month_of, read_monthly_spending
from billing.plans.repository import all_plans, get_plan
from billing.plans.reservations import reservation_uses

_NAME = Field("name", "Name", required=True, is_wide=True)
_BILLING = Choice(
    "billing",
    "Billing",
    options={"postpaid": "Postpaid: invoiced monthly", "prepaid": "Prepaid: stops at zero"},
    required=True,
)
_ON_INVOICES: list[Field | str] = [
    "On its invoices",
    Field("legal_name", "Legal name", "If it differs from the name."),
    Email("email", "Billing email"),
    Paragraph("address", "Address", is_wide=True),
    Field("tax_id", "Tax ID"),
    Money("tax_percent", "Tax rate", unit="%"),
]


@view("/tenants", OPERATORS)
async def list_tenants(visit: Visit) -> Page:
    async with visit.read() as tx:
        page = await repository.search_tenants(tx, visit.query.get("q", "").strip(), visit.page_request)
        spending = await read_monthly_spending(tx, month=(month := month_of(tx.now)))
        plans = {plan.id: plan.name for plan in await all_plans(tx)}
    spent = {tenant.id: spending.get(Total(month, tenant.id), Amount()) for tenant in page.data}
    return visit.show("tenants.html", page=page, spent=spent, plans=plans)


@view("/tenants/{tenant_id}", EVERYONE)
async def show_tenant(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        tenant = await repository.get_tenant(tx, tenant_id)
        plan = await get_plan(tx, tenant.plan_id) if tenant.plan_id else None
        spending = await read_monthly_spending(tx, month=month_of(tx.now), owner_id=tenant.id)
        reservations = await reservation_uses(tx, tenant.id)
    return visit.show(
        "tenant.html",
        tenant=tenant,
        plan=plan,
        reservations=reservations,
        spent=Amount.sum(spending.values()),
    )


@form_view("/tenants/new", OPERATOR_BILLING)
async def new_tenant(visit: Visit) -> Page:
    form = Form(
        "New tenant",
        [_NAME, _BILLING, CURRENCY, *await _terms(visit, None), *_ON_INVOICES],
        submit="Create tenant",
        back="/tenants",
        section="tenants",
        intro="Only the name is needed now. All but the currency can be changed later.",
        initial={"currency": "USD"},
    )
    return await visit.save(
        form,
        lambda tx: tenants.create_tenant(tx, form.new(NewTenant)),
        lambda tenant: visit.go(
            f"/tenants/{tenant.id}/keys", "Tenant created. It needs a key before it can send requests."
        ),
    )


@form_view("/tenants/{tenant_id}/edit", OPERATOR_BILLING)
async def edit_tenant(visit: Visit, tenant_id: str) -> Page:
    tenant = await visit.tenant(tenant_id)
    parts = [_NAME, _BILLING, *await _terms(visit, tenant), *_ON_INVOICES]
    return await _update(visit, tenant, f"Edit {tenant.name}", parts, "")


@form_view("/tenants/{tenant_id}/limits", OPERATOR_OWNERS)
async def edit_limits(visit: Visit, tenant_id: str) -> Page:
    tenant = await visit.tenant(tenant_id)
    parts = limit_fields(tenant.currency, visit.gateway.models, tenant.limits)
    return await _update(
        visit, tenant, f"Limits of {tenant.name}", parts, "An empty field is the plan's limit, or else none."
    )


@form_view("/tenants/{tenant_id}/suspend", OPERATOR_OWNERS)
async def suspend(visit: Visit, tenant_id: str) -> Page:
    tenant = await visit.tenant(tenant_id)
    intro = "Its keys are refused until you resume it. Running requests finish, and its portal stays open."
    form = Form(
        f"Suspend {tenant.name}",
        submit="Suspend",
        intro=intro,
        is_dangerous=True,
        back=f"/tenants/{tenant.id}",
        section="tenants",
    )
    return await visit.save(
        form, lambda tx: tenants.set_suspended(tx, tenant.id, suspended=True), "Tenant suspended."
    )


@view("/tenants/{tenant_id}/resume", OPERATOR_OWNERS, "POST")
async def resume(visit: Visit, tenant_id: str) -> Page:
    async with visit.change() as tx:
        await tenants.set_suspended(tx, tenant_id, suspended=False)
    return visit.go(f"/tenants/{tenant_id}", "Tenant resumed.")


async def _update(visit: Visit, tenant: Tenant, title: str, parts: Sequence[Field | str], intro: str) -> Page:
    form = Form(title, parts, intro=intro, initial=tenant, back=f"/tenants/{tenant.id}", section="tenants")
    return await visit.save(
        form, lambda tx: tenants.update_tenant(tx, tenant.id, form.change(TenantChange)), "Saved."
    )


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
    return [
        Choice(
            "plan_id", "Plan", options=told_apart(offered), blank="None: pay as you go", is_wide=not tenant
        ),
        Money("credit_limit", "Credit limit", "The most that a postpaid tenant may owe.", unit=unit),
        Money("low_balance", "Low balance alert", "Raised when it has this much left to spend.", unit=unit),
    ]
