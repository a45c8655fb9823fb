from saltgate.admin_ui.access import OPERATOR_BILLING, OPERATOR_OWNERS, OPERATORS
from saltgate.admin_ui.forms.fields import Choice, Count, Field, Money
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import CURRENCY, limit_fields
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts import plans
from saltgate.billing.accounts.limits import TenantLimits
from saltgate.billing.accounts.plans import NewPlan, PlanChange

_NAME = Field("name", "Name", required=True)


@view("/plans", OPERATORS)
async def list_plans(visit: Visit) -> Page:
    async with visit.read() as tx:
        return visit.show("plans.html", page=await plans.list_plans(tx, visit.page_request))


@form_view("/plans/new", OPERATOR_BILLING)
async def new_plan(visit: Visit) -> Page:
    form = Form(
        "New plan",
        [
            _NAME,
            CURRENCY,
            Money("monthly_fee", "Monthly fee"),
            Money("included_credit", "Included usage", "Each month. It does not carry over."),
            Money("discount_percent", "Discount", "On usage beyond what is included.", unit="%"),
            Money("minimum_spend", "Monthly minimum", "Any shortfall is invoiced."),
            Count(
                "reserved_tokens_per_minute",
                "Reserved tokens a minute",
                "They go first, and cost nothing more.",
            ),
            Money("reservation_fee", "Reservation fee", "For those, each month."),
            *_limits(visit, "", TenantLimits()),
        ],
        submit="Create plan",
        back="/plans",
        intro="A plan's amounts never change. For other terms, make another plan and move tenants to it.",
        initial={"currency": "USD"},
    )
    return await visit.save(form, lambda tx: plans.create_plan(tx, form.new(NewPlan)), "Plan created.")


@form_view("/plans/{plan_id}/edit", OPERATOR_BILLING)
async def edit_plan(visit: Visit, plan_id: str) -> Page:
    async with visit.read() as tx:
        plan = await plans.get_plan(tx, plan_id)
    offered = Choice(
        "archived", "New tenants", options={False: "May join", True: "May not: it is archived"}, required=True
    )
    parts = _NAME, offered, *_limits(visit, plan.currency, plan.limits)
    form = Form(f"Edit the plan {plan.name}", parts, back="/plans", initial=plan)
    return await visit.save(
        form, lambda tx: plans.update_plan(tx, plan.id, form.change(PlanChange)), "Plan saved."
    )


def _limits(visit: Visit, currency: str, current: TenantLimits) -> list[Field | str]:
    """The fields for a plan's limits. Those become tenants' limits, so only an owner gets them."""
    if not OPERATOR_OWNERS.includes(visit.user):
        return []
    fields = limit_fields(currency, visit.gateway.models, current)
    return ["Limits for tenants that have none of their own", *fields]
