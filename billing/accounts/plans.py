"""Plans and subscriptions: what a tenant pays for a month beside its usage, and since when."""

from collections import Counter
from datetime import datetime
from typing import Any

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import asdict, replace
from sqlalchemy import BigInteger, Column, ForeignKey, Index, func, select

from saltgate.billing.accounts.aliases import refuse_allowed_aliases
from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.discount_bands import DiscountBand, DiscountBands, DiscountMode, check_bands
from saltgate.billing.accounts.limits import Quota, TenantLimits, TenantLimitsChange, checked_limits
from saltgate.billing.accounts.namesakes import warn_of_namesake
from saltgate.billing.accounts.repository import lock_tenants
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import round_down
from saltgate.billing.core.currencies import checked_payable
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import Label, checked_currency, checked_label, checked_percent, with_changes
from saltgate.billing.core.ids import is_id, new_id
from saltgate.billing.core.store.columns import table_of
from saltgate.billing.core.store.installation import next_revision
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction


class NewPlan(Struct, frozen=True, forbid_unknown_fields=True):
    """A plan to create. The amounts are for a whole month, and `limits` are its tenants' defaults.

    `reservation_fee` buys `reserved_tokens_per_minute`, which go first and cost nothing more.
    `discount_percent` applies below the first of the `discount_bands`. If they are `graduated`, each applies
    to the usage within it. By `volume`, the highest that is reached applies to all.
    """

    name: Label
    currency: str = "USD"
    monthly_fee: Amount = field(default_factory=Amount)
    included_credit: Amount = field(default_factory=Amount)
    discount_percent: Amount = field(default_factory=Amount)
    minimum_spend: Amount = field(default_factory=Amount)
    limits: TenantLimits | None = None
    reserved_tokens_per_minute: Quota = 0
    reservation_fee: Amount = field(default_factory=Amount)
    discount_bands: DiscountBands = []
    discount_mode: DiscountMode = "graduated"


class PlanChange(Struct, frozen=True, forbid_unknown_fields=True):
    """A change to a plan but for its amounts: make another for new ones. None can join it `archived`."""

    name: Label | UnsetType = UNSET
    limits: TenantLimitsChange | UnsetType = UNSET
    archived: bool | UnsetType = UNSET


class Plan(Struct, frozen=True):
    id: str
    name: str
    currency: str
    monthly_fee: Amount
    included_credit: Amount
    discount_percent: Amount
    minimum_spend: Amount
    limits: TenantLimits
    archived: bool
    created_at: datetime
    reserved_tokens_per_minute: int = 0
    reservation_fee: Amount = field(default_factory=Amount)
    discount_bands: list[DiscountBand] = []
    discount_mode: DiscountMode = "graduated"

    @property
    def all_bands(self) -> list[DiscountBand]:
        return [DiscountBand(Amount(), self.discount_percent), *self.discount_bands]


class Subscription(Struct, frozen=True):
    """A tenant's time on a plan. It starts and ends between rollups."""

    id: str
    tenant_id: str
    plan_id: str
    starts_at: datetime
    ends_at: datetime | None


plans = table_of("plans", Plan, Column("reserved_tokens_per_minute", BigInteger, nullable=False), noun="plan")

subscriptions = table_of(
    "subscriptions",
    Subscription,
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("plan_id", ForeignKey(plans.c.id), nullable=False),
    Index(None, "tenant_id"),  # one tenant's history
)


async def get_plan(tx: Transaction, plan_id: str) -> Plan:
    return await tx.get(plans, Plan, plan_id)


async def plan_id_of(tx: Transaction, id_or_name: str) -> str:
    return await tx.id_of(plans, id_or_name)


async def list_plans(tx: Transaction, page: PageRequest) -> Page[Plan]:
    return await tx.page(plans, Plan, page)


async def all_plans(tx: Transaction) -> list[Plan]:
    return await tx.all(plans, Plan)


async def tenants_on(tx: Transaction, plan_id: str, page: PageRequest) -> Page[Tenant]:
    return await tx.page(tenants, Tenant, page, tenants.c.plan_id == (await get_plan(tx, plan_id)).id)


async def tenant_counts(tx: Transaction) -> Counter[str]:
    """How many tenants are on each plan, by its id."""
    counts = await tx.connection.execute(select(tenants.c.plan_id, func.count()).group_by(tenants.c.plan_id))
    return Counter(dict(counts.all()))


async def lock_plan(tx: Transaction, plan_id: str | None) -> None:
    """Lock a plan, before any tenant, so that one that joins cannot miss a change of its limits."""
    if plan_id and is_id(plan_id):
        await tx.connection.execute(select(plans.c.id).where(plans.c.id == plan_id).with_for_update())


async def subscribe(tx: Transaction, tenant: Tenant) -> None:
    """End the tenant's subscription, and start one to its `plan_id`, as of this quarter of an hour."""
    moment = round_down(tx.now)
    running = subscriptions.c.tenant_id == tenant.id, subscriptions.c.ends_at.is_(None)
    await tx.update(subscriptions, *running, ends_at=moment)
    if tenant.plan_id:
        subscription = Subscription(new_id("sub", tx.now), tenant.id, tenant.plan_id, moment, None)
        await tx.add(subscriptions, subscription)


async def subscriptions_of(tx: Transaction, tenant_id: str) -> list[tuple[Subscription, Plan]]:
    """The tenant's subscriptions with their plans, oldest first."""
    history = await tx.all(subscriptions, Subscription, subscriptions.c.tenant_id == tenant_id)
    return [(one, await get_plan(tx, one.plan_id)) for one in reversed(history)]


async def create_plan(tx: Transaction, new: NewPlan) -> Plan:
    await refuse_allowed_aliases(tx, new.limits)
    given: dict[str, Any] = asdict(new) | {
        "currency": checked_currency(new.currency),
        "limits": new.limits or TenantLimits(),
    }
    plan = _checked(Plan(id=new_id("plan", tx.now), archived=False, created_at=tx.now, **given))
    check_amounts(tx, plan)
    await warn_of_namesake(tx, plans, plan.id, plan.name)
    await tx.add(plans, plan)
    await audit(tx, "plan.create", None, plan.id, new, currency=plan.currency)
    return plan


async def update_plan(tx: Transaction, plan_id: str, change: PlanChange) -> Plan:
    await refuse_allowed_aliases(tx, change.limits)
    await lock_plan(tx, plan_id)
    before = await get_plan(tx, plan_id)
    plan = _checked(with_changes(before, change))
    if plan.name != before.name:
        await warn_of_namesake(tx, plans, plan.id, plan.name)
    await save_plan(tx, plan)
    await audit(tx, "plan.update", None, plan.id, change, before=before, currency=plan.currency)
    return plan


async def save_plan(tx: Transaction, plan: Plan) -> None:
    """Store a locked plan, and its tenants' copies of its terms."""
    await tx.save(plans, plan)
    members = tenants.c.plan_id == plan.id
    await lock_tenants(tx, (await tx.connection.scalars(select(tenants.c.id).where(members))).all())
    copies = {"plan_limits": plan.limits, "reserved_tokens_per_minute": plan.reserved_tokens_per_minute}
    await tx.update(tenants, members, **copies, revision=await next_revision(tx))


def check_amounts(tx: Transaction, plan: Plan) -> None:
    checked_percent(plan.discount_percent, "discount_percent")
    for param in ("monthly_fee", "included_credit", "minimum_spend", "reservation_fee"):
        if amount := getattr(plan, param):
            checked_payable(amount, plan.currency, param)
    if plan.reservation_fee and not plan.reserved_tokens_per_minute:
        raise InvalidInputError.of("reservation_fee", "needs 'reserved_tokens_per_minute'.")
    if plan.discount_mode == "volume" and not plan.discount_bands:
        raise InvalidInputError.of("discount_mode", "needs 'discount_bands'.")
    check_bands(tx, plan.all_bands, plan.currency)


async def having_joined(tx: Transaction, tenant: Tenant) -> Tenant:
    """The tenant with its copy of the terms of the plan that it names. Raises if it cannot join that."""
    if tenant.plan_id is None:
        return replace(tenant, plan_limits=TenantLimits(), reserved_tokens_per_minute=0)
    plan = await get_plan(tx, tenant.plan_id)
    if plan.currency != tenant.currency:
        message = f"This plan is in {plan.currency}, but the tenant is billed in {tenant.currency}."
        raise InvalidInputError(message, param="plan_id")
    if plan.archived:
        raise ConflictError("This plan is archived, so no tenant can join it.", param="plan_id")
    return replace(
        tenant, plan_limits=plan.limits, reserved_tokens_per_minute=plan.reserved_tokens_per_minute
    )


def _checked(plan: Plan) -> Plan:
    return replace(plan, name=checked_label(plan.name, "name"), limits=checked_limits(plan.limits))
