"""Who may open a page. Each page names one of these, and links to it show only for them."""

from dataclasses import dataclass
from typing import get_args

from saltgate.billing.users.schemas import Role, User

_ALL: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True)
class Audience:
    """Roles among the operator's users, and among a tenant's."""

    operators: tuple[Role, ...] = ()
    tenants: tuple[Role, ...] = ()

    def includes(self, user: User) -> bool:
        return user.role in (self.tenants if user.tenant_id else self.operators)


EVERYONE = Audience(_ALL, _ALL)
OWNERS = Audience(("owner",), ("owner",))
PAYERS = Audience(("owner", "billing"), ("owner", "billing"))
OPERATORS = Audience(_ALL)
OPERATOR_BILLING = Audience(("owner", "billing"))
OPERATOR_OWNERS = Audience(("owner",))
