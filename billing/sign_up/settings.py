"""What the operator offers to those who sign up."""

from msgspec.structs import replace
from sqlalchemy import select

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.plans import Plan, get_plan
from saltgate.billing.core.currencies import money_text
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_currency, with_changes
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.prices.repository import prices_for
from saltgate.billing.sign_up.schemas import SignUpSettings, SignUpSettingsChange
from saltgate.billing.sign_up.tables import sign_up_settings


async def get_sign_up_settings(tx: Transaction) -> SignUpSettings:
    settings: SignUpSettings = await tx.scalar_one(select(sign_up_settings.c.settings))
    return settings


async def lock_sign_ups(tx: Transaction) -> None:
    """Keep out, until commit, others that change a sign-up or the settings. It precedes any other lock."""
    await tx.connection.execute(select(sign_up_settings.c.id).with_for_update())


async def update_sign_up_settings(tx: Transaction, change: SignUpSettingsChange) -> SignUpSettings:
    await lock_sign_ups(tx)
    before = await get_sign_up_settings(tx)
    settings = with_changes(before, change)
    settings = replace(
        settings,
        currency=checked_currency(settings.currency),
        plan_ids=list(dict.fromkeys(settings.plan_ids)),
        trial_credit=settings.trial_credit or None,
    )
    for plan in [await get_plan(tx, one) for one in settings.plan_ids]:
        if plan.id not in before.plan_ids or settings.currency != before.currency:
            _check_new_plan(tx, plan, settings.currency)
    if not any(price.currency == settings.currency for price in await prices_for(tx, None)):
        message = f"No model has a list price in {settings.currency}, so new tenants' requests are refused."
        tx.warn("unpriced_currency", message)
    await tx.update(sign_up_settings, settings=settings)
    await audit(tx, "sign_up.configure", None, "sign-up", settings, before=before)
    return settings


async def plans_on_offer(tx: Transaction, settings: SignUpSettings) -> list[Plan]:
    """The chosen plans, but for those that have since been archived or given a reservation."""
    plans = [await get_plan(tx, one) for one in settings.plan_ids]
    return [plan for plan in plans if not _obstacle(plan, settings.currency)]


async def plans_to_pick_from(tx: Transaction) -> list[Plan]:
    """Raises if all the chosen plans are gone, since a tenant without one would have none of their limits."""
    settings = await get_sign_up_settings(tx)
    if not (plans := await plans_on_offer(tx, settings)) and settings.plan_ids:
        raise ConflictError("No plan is on offer at the moment, so nobody can sign up. Try again later.")
    return plans


async def picked_plan_id(tx: Transaction, plan_id: str | None) -> str | None:
    """The applicant's pick, if it is on offer. Where there is no choice, it need not have made one."""
    offered = [plan.id for plan in await plans_to_pick_from(tx)]
    if plan_id in offered:
        return plan_id
    if plan_id or len(offered) > 1:
        raise InvalidInputError("Choose one of the plans that are on offer now.", param="plan_id")
    return offered[0] if offered else None


def _obstacle(plan: Plan, currency: str) -> str:
    if plan.currency != currency:
        return f"is in {plan.currency}, but those who sign up are billed in {currency}"
    if plan.reserved_tokens_per_minute:
        return "reserves tokens, which a stranger could use before it has paid for them"
    return "is archived" if plan.archived else ""


def _check_new_plan(tx: Transaction, plan: Plan, currency: str) -> None:
    if obstacle := _obstacle(plan, currency):
        raise InvalidInputError(f"The plan {plan.name} {obstacle}.", param="plan_ids")
    if charged := plan.monthly_fee + plan.minimum_spend:
        tx.warn(
            "unpaid_fee",
            f"{plan.name} charges up to {money_text(charged, currency)} a month beside usage. A tenant that "
            "has paid nothing in is sent an invoice for that, and is refused requests until it pays.",
        )
    if plan.included_credit > plan.monthly_fee:
        message = f"{plan.name} includes more credit than it costs, and one person can sign up many times."
        tx.warn("free_credit", message)
