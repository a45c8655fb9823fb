"""From LiteLLM's teams, users and keys to tenants and keys.

A team is a tenant. So is a user who has keys outside any team, and a key that has neither. LiteLLM also
limits groups of keys that are no tenant: an organization, a project, a member of a team. Each of their limits
is divided among the tenants or keys under it, so that together they never get more.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from saltgate.billing.accounts.limits import Limits, TenantLimits
from saltgate.billing.accounts.schemas import NewKey, NewTenant
from saltgate.gateway.importing.litellm.allowances import Allowance
from saltgate.gateway.importing.litellm.export import Export
from saltgate.gateway.importing.litellm.limits import LimitReader
from saltgate.gateway.importing.litellm.rows import (
    Budget,
    Key,
    Membership,
    Organization,
    Project,
    Row,
    Team,
    User,
)
from saltgate.gateway.importing.litellm.values import one_line
from saltgate.gateway.importing.report import Differences
from saltgate.gateway.importing.schemas import ImportedKey, ImportedTenant

SomeRow = TypeVar("SomeRow", bound=Row)

_CONSOLE_TEAM = "litellm-dashboard"
_MASTER_KEYS_USER = "default_user_id"
_INFERENCE_ROUTES = frozenset(("llm_api_routes", "openai_routes"))


class LeftOutError(Exception):
    """A team or a key that would be able to do more here. Its argument says why."""


class LeftOut(NamedTuple):
    row: Row
    cause: str


class _Scope(NamedTuple):
    """Limits that some tenants or keys have together."""

    label: str
    source_id: str
    allowance: Allowance


def label_of(row: Row) -> str:
    return f"{row.noun} {one_line(row.name)}"


class Accounts:
    """`users_share_budgets` is LiteLLM's setting by which a user's budget also covers their teams' keys."""

    def __init__(
        self, export: Export, limits: LimitReader, differences: Differences, *, users_share_budgets: bool
    ) -> None:
        self.left_out: list[LeftOut] = []
        self._export, self._limits, self._differences = export, limits, differences
        self._users_share_budgets = users_share_budgets
        self._owners: dict[str, Row] = {}
        self._keys: defaultdict[str, list[Key]] = defaultdict(list)
        self._holders: defaultdict[_Scope, dict[str, None]] = defaultdict(dict)
        self._scopes: dict[str, _Scope] = {}
        rows: list[Team | Key] = [*export.rows(Team).values(), *export.rows(Key).values()]
        for row in rows:
            try:
                self._add_key(row) if isinstance(row, Key) else self._add_team(row)
            except LeftOutError as error:
                self.left_out.append(LeftOut(row, str(error)))

    def tenants(self) -> list[ImportedTenant]:
        allowances: defaultdict[str, Allowance] = defaultdict(Allowance)
        for scope, holders in self._holders.items():
            if len(holders) > 1 and scope.allowance.caps:
                note = "Limits that several tenants or keys share have no equal. Each gets an equal part."
                self._differences.add(scope.label, note)
            share = scope.allowance.share(len(holders))
            for holder in holders:
                allowances[holder] &= share
        models, tenants = self._limits.names.every_model, []
        for holder, owner in self._owners.items():
            keys = [
                _imported(key, allowances[key.token].as_limits(Limits, models)) for key in self._keys[holder]
            ]
            limits, external_id = allowances[holder].as_limits(TenantLimits, models), self._external_id(owner)
            new = NewTenant(one_line(owner.name), limits=limits, external_id=external_id)
            tenants.append(ImportedTenant(label_of(owner), holder, new, owner.blocked, keys))
        return tenants

    def _external_id(self, owner: Row) -> str | None:
        is_taken = isinstance(owner, User) and owner.id in self._export.rows(Team)
        return None if isinstance(owner, Key) or is_taken else one_line(owner.id)

    def _add_team(self, team: Team) -> None:
        scopes = [self._scope(team), *map(self._scope, self._found(Organization, team.organization_id))]
        self._owners[_source_id(team)] = team
        self._hold(_source_id(team), scopes)

    def _add_key(self, key: Key) -> None:
        self._check_usable(key)
        users, projects = self._users(key), self._found(Project, key.project_id)
        if any(row.blocked or not row.metadata.scim_active for row in (*users, *projects)):
            raise LeftOutError("its user or its project is blocked")
        own = [self._scope(row) for row in (key, *projects)]
        organizations = self._found(Organization, key.organization_id)
        owner: Row
        if teams := self._found(Team, key.team_id):
            owner, shared = teams[0], []
            if _source_id(owner) not in self._owners:
                raise LeftOutError("its team is left out")
            own += [self._scope(row) for row in organizations if row.id != teams[0].organization_id]
            own += [self._scope(row) for row in self._membership(teams[0], key)]
            own += [self._scope_across_teams(user) for user in users]
        else:
            is_personal = key.user_id not in (None, _MASTER_KEYS_USER)
            owner = User(user_id=key.user_id) if key.user_id and is_personal else key
            owner = users[0] if users and is_personal else owner
            shared = [self._scope(row) for row in (*organizations, *users)]
            shared += [self._scope_across_teams(user) for user in users]
        self._owners[holder := _source_id(owner)] = owner
        self._keys[holder].append(key)
        self._hold(holder, shared)
        self._hold(key.token, own)

    def _check_usable(self, key: Key) -> None:
        if key.team_id == _CONSOLE_TEAM:
            raise LeftOutError("it is a sign-in to LiteLLM's console")
        if key.blocked or key.deleted_at:
            raise LeftOutError("it is blocked" if key.blocked else "it is deleted")
        if key.expires and key.expires <= self._limits.now:
            raise LeftOutError("it has expired")
        if key.allowed_routes and _INFERENCE_ROUTES.isdisjoint(key.allowed_routes):
            raise LeftOutError("it has allowed_routes, and a key here may call all of a tenant's routes")

    def _users(self, key: Key) -> list[User]:
        """LiteLLM serves a key whose user has no row. A team's key is bounded by its team in any case."""
        if user := self._export.rows(User).get(key.user_id or ""):
            return [user]
        if key.user_id not in (None, _MASTER_KEYS_USER) and not self._export.has_all_users:
            if not key.team_id or self._users_share_budgets:
                raise LeftOutError(_missing(User))
            self._differences.add(
                label_of(key), "Its user is not in the export, so no rate of theirs applies."
            )
        return []

    def _membership(self, team: Team, key: Key) -> list[Membership]:
        if key.user_id is None:
            return []
        members, blank = self._export.rows(Membership), Membership(team_id=team.id, user_id=key.user_id)
        if not self._export.has_memberships:
            self._differences.add(
                label_of(team), "The export has no memberships, so members have no limits of their own."
            )
        member = members.get(blank.id, blank)
        if any(budget.max_budget is not None for budget in self._found(Budget, member.budget_id)):
            return [member]
        return [member, replace(member, budget_id=team.metadata.team_member_budget_id)]

    def _found(self, table: type[SomeRow], row_id: str | None) -> list[SomeRow]:
        if row_id is not None and row_id not in self._export.rows(table):
            raise LeftOutError(_missing(table))
        return [] if row_id is None else [self._export.rows(table)[row_id]]

    def _scope(self, row: Row) -> _Scope:
        if (source_id := f"{_source_id(row)} {row.budget_id}") not in self._scopes:
            budgets, note = self._found(Budget, row.budget_id), partial(self._differences.add, label_of(row))
            for field in (field for one in (row, *budgets) for field in one.unread):
                note(f"{one_line(field)} has no equal.")
            allowance = self._limits.allowance(row, next(iter(budgets), None), note)
            self._scopes[source_id] = _Scope(label_of(row), source_id, allowance)
        return self._scopes[source_id]

    def _scope_across_teams(self, user: User) -> _Scope:
        """The part of a user's limits that also covers the keys that they have in teams."""
        whole = self._scope(user)
        caps = whole.allowance.caps
        if not self._users_share_budgets:
            caps = tuple(cap for cap in caps if not cap.name.endswith("_budget"))
        return _Scope(whole.label, f"{whole.source_id} across teams", Allowance(caps))

    def _hold(self, holder: str, scopes: Iterable[_Scope]) -> None:
        for scope in scopes:
            self._holders[scope][holder] = None


def _imported(key: Key, limits: Limits) -> ImportedKey:
    return ImportedKey(label_of(key), key.token, key.hint, NewKey(one_line(key.name), limits, key.expires))


def _source_id(row: Row) -> str:
    return f"litellm {row.noun} {row.id}"


def _missing(table: type[Row]) -> str:
    return (
        f"its {table.noun} is not in the export, and may limit it. Export the {table.noun}s, and import again"
    )
