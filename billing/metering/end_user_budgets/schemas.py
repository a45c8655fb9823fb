import hmac
from datetime import datetime

from msgspec import UNSET, Struct, UnsetType

from saltgate.billing.core.amounts import Amount

MOST_OWN_BUDGETS = 1_000_000


class DefaultBudget(Struct, frozen=True):
    """What each end user without a budget of its own may spend in a month. Null is no limit.

    While there is one, a request that names no end user is refused, unless `allow_no_end_user` is set.
    """

    monthly_budget: Amount | None = None
    allow_no_end_user: bool = False

    @property
    def requires_end_user(self) -> bool:
        return self.monthly_budget is not None and not self.allow_no_end_user


class DefaultBudgetChange(Struct, frozen=True, forbid_unknown_fields=True):
    """A change to the default budget. A field that is left out stays as it is."""

    monthly_budget: Amount | UnsetType | None = UNSET
    allow_no_end_user: bool | UnsetType = UNSET


class BudgetPolicy(DefaultBudget, frozen=True, kw_only=True):
    """All that a worker keeps of a tenant's budgets for end users. Any change to them raises `revision`.

    `generation` rises whenever a copy of an end user's total may have gone wrong, and must be loaded again.
    """

    tenant_id: str
    own_budgets: int = 0
    secret: bytes = b""
    revision: int = 0
    generation: int = 0

    @property
    def has_budgets(self) -> bool:
        return self.monthly_budget is not None or self.own_budgets > 0

    def pseudonym(self, end_user: str) -> str:
        """Stands for an end user outside the database, where its name must not go."""
        return hmac.digest(self.secret, end_user.encode(), "sha256")[:16].hex()


class NewEndUserBudget(Struct, frozen=True, forbid_unknown_fields=True):
    """A budget for one end user, in place of the default. Null is no limit, and 0 stops the end user."""

    end_user: str
    monthly_budget: Amount | None


class EndUserBudget(Struct, frozen=True):
    """One end user's own budget, in place of the default. Null is no limit."""

    id: str
    tenant_id: str
    end_user: str
    monthly_budget: Amount | None
    created_at: datetime


class EndUserBudgetUse(Struct, frozen=True):
    """What an end user has spent in this month, and has `left` of the budget that applies. Null is no limit.

    `budget_id` is that of its own budget, and null where the default applies.
    """

    end_user: str
    budget_id: str | None
    monthly_budget: Amount | None
    spent: Amount
    left: Amount | None
    currency: str
    resets_at: datetime
