"""The rows of all the files of an export. A record's fields tell which table it is from."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar, cast

from saltgate.billing.core.errors import InvalidInputError
from saltgate.gateway.importing.litellm.cells import is_false, normalized
from saltgate.gateway.importing.litellm.config import Deployment
from saltgate.gateway.importing.litellm.export_files import documents_in
from saltgate.gateway.importing.litellm.rows import (
    Budget,
    Key,
    Membership,
    Metadata,
    Organization,
    Project,
    Row,
    Team,
    User,
)
from saltgate.gateway.importing.litellm.values import Fields, converted, fields_set

SomeRow = TypeVar("SomeRow", bound=Row)

_USER_FIELDS = frozenset(("user_email", "user_role", "user_alias", "models", "max_budget"))
_NESTED = "keys", "teams", "team_memberships", "litellm_budget_table", "team_member_budget_table"
_WITHOUT_EFFECT = frozenset(
    """created_at created_by updated_at updated_by settings_updated_at last_active model_spend total_spend
    soft_budget_cooldown rotation_count last_rotation_at key_rotation_at key_type key_count keys_count
    members_count admins members members_with_roles users organization_memberships teams keys team_id
    team_alias team_memberships user user_email created_by_user organization_id org_id project_alias
    description password password_reset_required last_breach_check_at sso_user_id user_role token_id key
    litellm_budget_table team_member_budget_table litellm_organization_table default_team_member_models
    """.split()  # noqa: SIM905
)
"""The fields that limit nothing, and that no request depends on."""


class Export:
    """`totals` has the number of rows that a paged list says it has, by noun."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.deployments: list[Deployment] = []
        self.has_memberships = False
        self.totals: dict[str, int] = {}
        self._rows: defaultdict[type[Row], dict[str, Row]] = defaultdict(dict)
        for path in paths:
            for place, document in documents_in(path):
                try:
                    self._add_document(document, place)
                except RecursionError:
                    raise InvalidInputError(f"{place}: it is nested too deeply") from None

    def rows(self, table: type[SomeRow]) -> Mapping[str, SomeRow]:
        return cast(Mapping[str, SomeRow], self._rows[table])

    def lacks_pages(self, table: type[Row]) -> bool:
        return len(self._rows[table]) < self.totals.get(table.noun, 0)

    @property
    def has_all_users(self) -> bool:
        return bool(self._rows[User] or User.noun in self.totals) and not self.lacks_pages(User)

    def _add_document(self, document: object, place: str) -> None:
        if isinstance(document, list):
            for number, one in enumerate(document, 1):
                self._add_document(one, f"{place}, record {number}")
        elif not isinstance(document, dict):
            raise InvalidInputError(f"{place} is no record; ask /key/list with return_full_object=true")
        elif isinstance(info := document.get("info"), dict):
            self._add_record({"token": None, "key": document.get("key")} | info, place)
        elif _table_of(document) or "litellm_params" in document:
            self._add_record(document, place)
        else:
            self._add_lists(document, place)

    def _add_lists(self, page: Fields, place: str) -> None:
        lists = {name: rows for name, rows in page.items() if isinstance(rows, list)}
        if not lists or "detail" in page:
            what = (
                "an error from LiteLLM" if page.keys() & {"error", "detail"} else "of no table that is known"
            )
            raise InvalidInputError(f"{place} is {what}")
        for name, rows in lists.items():
            self._add_document(rows, f"{place}, {name}")
            total = page.get("total_count", page.get("total")) if len(lists) == 1 else None
            noun = name.removesuffix("s")
            self.totals[noun] = max(self.totals.get(noun, 0), total if isinstance(total, int) else 0)

    def _add_record(self, record: Fields, place: str, *, is_nested: bool = False) -> None:
        """A row that stands alone is fuller than its copy inside another."""
        fields = normalized(record, place)
        if "litellm_params" in fields:
            self.deployments.append(converted(fields, Deployment, place))
        elif table := _table_of(record):
            self.has_memberships |= table is Membership or "team_memberships" in record
            fields |= _own_fields(table, fields)
            for name in _NESTED:
                nested = fields.get(name)
                for one in nested if isinstance(nested, list) else [nested]:
                    if isinstance(one, dict):
                        self._add_record(one, f"{place}, {name}", is_nested=True)
            row = converted(fields | {"unread": _unread(table, fields)}, table, place)
            if not (is_nested and row.id in self._rows[table]):
                self._rows[table][row.id] = row


def _table_of(record: Fields) -> type[Row] | None:
    names = record.keys()
    if "token" in names or {"key", "key_name"} <= names or str(record.get("key")).startswith("sk-"):
        return Key
    if "project_id" in names:
        return Project
    if "user_id" in names:
        return Membership if "team_id" in names and not names & _USER_FIELDS else User
    by_id: dict[str, type[Row]] = {"team_id": Team, "organization_id": Organization, "budget_id": Budget}
    return next((table for name, table in by_id.items() if name in names), None)


def _own_fields(table: type[Row], fields: Fields) -> Fields:
    """Those that the API spells otherwise than the tables do."""
    budget = fields.get("litellm_budget_table")
    own = (
        {"budget_id": budget.get("budget_id") or fields.get("budget_id")} if isinstance(budget, dict) else {}
    )
    if table is Key:
        token = str(fields.get("token") or fields.get("key"))
        is_secret = token.startswith("sk-") and not token.startswith("sk-...")
        own["token"] = (
            hashlib.sha256(token.encode(errors="replace")).hexdigest() if is_secret else token.lower()
        )
        own["organization_id"] = fields.get("organization_id") or fields.get("org_id")
    return own


def _unread(table: type[Row], fields: Fields) -> list[str]:
    read = _WITHOUT_EFFECT.union(table.__struct_fields__)
    names = [name for name in fields_set(fields, but=read) if not is_false(fields[name])]
    metadata = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
    return names + [f"metadata.{name}" for name in fields_set(metadata, but=Metadata.__struct_fields__)]
