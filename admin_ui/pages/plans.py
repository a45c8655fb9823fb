from saltgate.admin_ui.access import OPERATOR_BILLING, OPERATOR_OWNERS, OPERATORS
from saltgate.admin_ui.forms.contracts import REASON, BandLines
from saltgate.admin_ui.forms.fields import Choice, Count, Field, Money
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import CURRENCY, limit_fields
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts import plans
from saltgate.billing.accounts.limits import TenantLimits
from saltgate.billing.accounts.plans import NewPlan, PlanChange
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import money_text
from saltgate.billing.invoices.plan_corrections import CorrectedPlan, PlanCorrection, correct_plan

_NAME = Field("name", "Name", required=True)
_MOST_NAMED = 5


@view("/plans", OPERATORS)
async def list_plans(visit: Visit) -> Page:
    async with visit.read() as tx:
        page, counts = await plans.list_plans(tx, visit.page_request), await plans.tenant_counts(tx)
        return visit.show("plans.html", page=page, counts=counts)


@view("/plans/{plan_id}/tenants", OPERATORS)
async def list_plan_tenants(visit: Visit, plan_id: str) -> Page:
    async with visit.read() as tx:
        plan, page = (
            await plans.get_plan(tx, plan_id),
            await plans.tenants_on(tx, plan_id, visit.page_request),
        )
        return visit.show("plan_tenants.html", plan=plan, page=page)


@form_view("/plans/new", OPERATOR_BILLING)
async def new_plan(visit: Visit) -> Page:
    form = Form(
        "New plan",
        [
            _NAME,
            CURRENCY,
            *_amounts(""),
            *_limits(visit, "", TenantLimits()),
        ],
        submit="Create plan",
        back="/plans",
        intro="A plan's amounts hold for all its time. For other terms later, make another and move tenants.",
        initial={"currency": "USD"},
    )
    return await visit.save(
        form,
        lambda tx: plans.create_plan(tx, form.new(NewPlan)),
        lambda plan: (
            f"Plan {plan.name} created, with a fee of {money_text(plan.monthly_fee, plan.currency)} a month."
        ),
    )


@form_view("/plans/{plan_id}/edit", OPERATOR_BILLING)
async def edit_plan(visit: Visit, plan_id: str) -> Page:
    async with visit.read() as tx:
        plan, count = await plans.get_plan(tx, plan_id), (await plans.tenant_counts(tx))[plan_id]
    offered = Choice(
        "archived", "New tenants", options={False: "May join", True: "May not: it is archived"}, required=True
    )
    parts = _NAME, offered, *_limits(visit, plan.currency, plan.limits)
    form = Form(
        f"Edit the plan {plan.name}", parts, back="/plans", intro=f"It has {_tenants(count)}.", initial=plan
    )
    return await visit.save(
        form,
        lambda tx: plans.update_plan(tx, plan.id, form.change(PlanChange)),
        lambda new: form.saved(f"the plan {new.name}"),
    )


@form_view("/plans/{plan_id}/correct", OPERATOR_BILLING)
async def correct_amounts(visit: Visit, plan_id: str) -> Page:
    async with visit.read() as tx:
        plan = await plans.get_plan(tx, plan_id)
    intro = "For a mistake. It goes back to the plan's start, so for new terms make another plan instead."
    parts = REASON, *_amounts(plan.currency)
    form = Form(
        f"Correct the plan {plan.name}", parts, submit="Correct", back="/plans", intro=intro, initial=plan
    )
    return await visit.save(
        form,
        lambda tx: correct_plan(tx, plan.id, form.change(PlanCorrection)),
        lambda new: f"Plan {new.name} corrected. {_effect(new)}",
        confirm=lambda new: f"{new.name} will have had these amounts from its start. {_effect(new)}",
    )


def _effect(plan: CorrectedPlan) -> str:
    applies = f"This applies to {_tenants(len(plan.adjustments))}, past and present"
    if not (changed := [one for one in plan.adjustments if one.amount]):
        return f"{applies}, and to nothing that was invoiced."
    named = [f"{one.tenant_name} {money_text(one.amount, plan.currency)}" for one in changed[:_MOST_NAMED]]
    if rest := changed[_MOST_NAMED:]:
        named.append(f"{len(rest)} more {money_text(Amount.sum(one.amount for one in rest), plan.currency)}")
    return f"{applies}. For what was invoiced, next invoices change by this before tax: {'; '.join(named)}."


def _tenants(count: int) -> str:
    return f"{count:,} tenant{'' if count == 1 else 's'}"


def _amounts(currency: str) -> list[Field | str]:
    def money(name: str, label: str, hint: str = "", unit: str = currency) -> Money:
        return Money(name, label, hint, unit=unit, if_empty=Amount())

    modes = {"graduated": "Graduated: the usage within it", "volume": "By volume: all of the usage"}
    return [
        money("monthly_fee", "Monthly fee"),
        money("included_credit", "Included usage", "Each month. It does not carry over."),
        money("minimum_spend", "Monthly minimum", "Any shortfall is invoiced."),
        Count(
            "reserved_tokens_per_minute",
            "Reserved tokens a minute",
            "They go first, and cost nothing more.",
            if_empty=0,
        ),
        money("reservation_fee", "Reservation fee", "For those, each month."),
        "Discount on a month's usage beyond what is included",
        money("discount_percent", "Discount", "Up to the first band, if there is one.", unit="%"),
        Choice("discount_mode", "A band applies to", options=modes, required=True),
        BandLines(
            "discount_bands",
            "Bands",
            "A line for each, in rising order: “1000: 5%” is 5% off from 1000.",
            if_empty=[],
            is_wide=True,
        ),
    ]


def _limits(visit: Visit, currency: str, current: TenantLimits) -> list[Field | str]:
    """The fields for a plan's limits. Those become tenants' limits, so only an owner gets them."""
    if not OPERATOR_OWNERS.includes(visit.user):
        return []
    fields = limit_fields(currency, visit.gateway.models, current)
    return ["Limits for tenants that have none of their own", *fields]
