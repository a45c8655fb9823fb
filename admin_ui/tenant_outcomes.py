"""What a change to a tenant does to its bills, in the words of a confirmation."""

from collections.abc import Iterator, Mapping

from saltgate.admin_ui.formats import exact_text
from saltgate.billing.accounts.plans import Plan
from saltgate.billing.accounts.schemas import Tenant


def outcome_of(before: Tenant, after: Tenant, plans: Mapping[str, Plan]) -> str:
    """Empty if the change costs and stops nothing. It names no balance, which usage would keep changing."""
    return " ".join(_sentences(before, after, plans))


def plan_text(plan: Plan) -> str:
    text = f"{plan.name}, at {exact_text(plan.monthly_fee + plan.reservation_fee, plan.currency)} a month"
    if plan.minimum_spend:
        text += f" with a minimum of {exact_text(plan.minimum_spend, plan.currency)}"
    return text


def _sentences(before: Tenant, after: Tenant, plans: Mapping[str, Plan]) -> Iterator[str]:
    name = after.name
    if before.plan_id != after.plan_id:
        for verb, plan_id in (("leaves", before.plan_id), ("joins", after.plan_id)):
            if plan_id:
                yield f"{name} {verb} the plan {plan_text(plans[plan_id])}."
        yield "That counts from this quarter of an hour, and the month is prorated."
    limit = "no limit" if after.credit_limit is None else exact_text(after.credit_limit, after.currency)
    if before.billing != after.billing and after.billing == "prepaid":
        yield f"{name} becomes prepaid: its requests are refused once its balance is spent."
    elif before.billing != after.billing:
        yield f"{name} becomes postpaid: it is invoiced after use, and what it may owe is set to {limit}."
    elif before.credit_limit != after.credit_limit:
        yield f"What {name} may owe before its requests are refused is set to {limit}."
    if (was := before.tax_percent or 0) != (now := after.tax_percent or 0):
        yield (
            f"The tax for {name} goes from {was}% to {now}%, also on the usage that is not invoiced yet. "
            "A draft keeps its rate until it is refreshed."
        )
