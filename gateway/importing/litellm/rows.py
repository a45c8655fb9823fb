"""The rows of LiteLLM's tables, which its API answers with too."""

import re
from datetime import datetime
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from saltgate.gateway.importing.litellm.values import Number

Spend = Annotated[float, Meta(ge=-1e18)]

_SHA256 = re.compile("[0-9a-f]{64}")
_SHORTENED = re.compile(r"sk-\.\.\.([!-~]{4})")


class Window(Struct, frozen=True):
    """One of several budgets that hold at once."""

    max_budget: Number
    budget_duration: str
    reset_at: datetime | None = None


class ModelBudget(Struct, frozen=True):
    """LiteLLM takes both spellings of a budget and of its duration."""

    max_budget: Number | None = None
    budget_limit: Number | None = None
    budget_duration: str | None = None
    time_period: str | None = None
    rpm_limit: Number | None = None
    tpm_limit: Number | None = None


class Metadata(Struct, frozen=True):
    model_rpm_limit: dict[str, Number] = {}
    model_tpm_limit: dict[str, Number] = {}
    team_member_budget_id: str | None = None
    scim_active: bool = True


class Row(Struct, frozen=True, kw_only=True):
    """The limits that any row may have. `unread` names its other fields that are set."""

    noun: ClassVar[str]

    max_budget: Number | None = None
    budget_duration: str | None = None
    budget_reset_at: datetime | None = None
    budget_limits: list[Window] = []
    spend: Spend = 0
    rpm_limit: Number | None = None
    tpm_limit: Number | None = None
    max_parallel_requests: Number | None = None
    models: list[str] = []
    model_max_budget: dict[str, ModelBudget | Number] = {}
    model_rpm_limit: dict[str, Number] = {}
    model_tpm_limit: dict[str, Number] = {}
    metadata: Metadata = Metadata()
    blocked: bool = False
    budget_id: str | None = None
    unread: list[str] = []

    @property
    def id(self) -> str:
        return str(getattr(self, f"{self.noun}_id"))

    @property
    def name(self) -> str:
        return getattr(self, f"{self.noun}_alias", None) or self.id


class Budget(Row, frozen=True):
    """Limits that other rows point to. Each of those has them for itself."""

    noun = "budget"

    allowed_models: list[str] = []


class Organization(Row, frozen=True):
    noun = "organization"

    organization_id: str
    organization_alias: str | None = None


class Team(Row, frozen=True):
    noun = "team"

    team_id: str
    team_alias: str | None = None
    organization_id: str | None = None


class Project(Row, frozen=True):
    noun = "project"

    project_id: str
    project_alias: str | None = None


class User(Row, frozen=True):
    noun = "user"

    user_id: str
    user_alias: str | None = None
    user_email: str | None = None

    @property
    def name(self) -> str:
        return self.user_alias or self.user_email or self.id


class Membership(Row, frozen=True):
    """A user's limits within a team."""

    noun = "member"

    team_id: str
    user_id: str

    @property
    def id(self) -> str:
        return f"{self.user_id} of {self.team_id}"


class Key(Row, frozen=True):
    """`token` is the secret's SHA-256, and `key_name` its last characters."""

    noun = "key"

    token: str
    key_name: str | None = None
    key_alias: str | None = None
    expires: datetime | None = None
    deleted_at: datetime | None = None
    allowed_routes: list[str] = []
    team_id: str | None = None
    user_id: str | None = None
    project_id: str | None = None
    organization_id: str | None = None

    def __post_init__(self) -> None:
        if not _SHA256.fullmatch(self.token):
            raise ValueError("token must be the key's SHA-256, as 64 hex digits")

    @property
    def id(self) -> str:
        return self.token

    @property
    def name(self) -> str:
        return (self.key_alias or "").strip() or (f"sk-...{self.hint}" if self.hint else self.token[:8])

    @property
    def hint(self) -> str:
        found = _SHORTENED.fullmatch(self.key_name or "")
        return found[1] if found else ""
