"""The parts of a LiteLLM config that have an equal here, and the names of the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

from msgspec import Struct

from saltgate.billing.core.errors import InvalidInputError
from saltgate.gateway.importing.litellm.config_files import read_config_files
from saltgate.gateway.importing.litellm.values import Fields, Number, converted, exact, fields_set

_VARIABLE = "os.environ/"


class UnsetVariableError(Exception):
    """Its argument is the variable's name."""


class Deployment(Struct, frozen=True):
    """One server of a model. Its fields are read when it is used, since they may name unset variables."""

    model_name: str
    litellm_params: Fields
    model_info: Fields = {}


class _Alias(Struct, frozen=True):
    model: str


class _Credential(Struct, frozen=True):
    credential_name: str
    credential_values: Fields


class _Margin(Struct, frozen=True):
    percentage: Number = 0
    fixed_amount: Number = 0


class _Routing(Struct, frozen=True):
    fallbacks: list[dict[str, list[str | _Alias]] | str] = []
    default_fallbacks: list[str] = []


class _RouterSettings(_Routing, frozen=True):
    model_group_alias: dict[str, str | _Alias] = {}


class _LitellmSettings(_Routing, frozen=True):
    model_alias_map: dict[str, str] = {}
    cost_margin_config: dict[str, Number | _Margin] = {}


class _GeneralSettings(Struct, frozen=True):
    apply_user_budget_to_team_keys: bool = False


class Sections(Struct, frozen=True):
    model_list: list[Deployment] = []
    credential_list: list[_Credential] = []
    environment_variables: Fields = {}
    router_settings: _RouterSettings = _RouterSettings()
    litellm_settings: _LitellmSettings = _LitellmSettings()
    general_settings: _GeneralSettings = _GeneralSettings()


@dataclass(frozen=True)
class Config:
    """`unread` names the settings that have no equal here."""

    sections: Sections
    unread: list[str]
    environment: Mapping[str, str]

    @classmethod
    def read(cls, path: Path, environment: Mapping[str, str]) -> Self:
        given = read_config_files(path)
        if not given.keys() & set(Sections.__struct_fields__):
            raise InvalidInputError(f"{path} is not a LiteLLM config: it has no model_list and no settings")
        sections, variables = converted(given, Sections, str(path)), dict(environment)
        for name, value in sections.environment_variables.items():
            named = str(value).removeprefix(_VARIABLE)
            if found := variables.get(named) if named != str(value) else named:
                variables[name] = found
        unread = fields_set(given, but=Sections.__struct_fields__)
        for name in ("router_settings", "litellm_settings", "general_settings"):
            read = getattr(sections, name).__struct_fields__
            unread += [f"{name}.{one}" for one in given.get(name, {}) if one not in read]
        return cls(sections, unread, variables)

    @property
    def aliases(self) -> dict[str, str]:
        given = self.sections.router_settings.model_group_alias
        return {
            alias: _name(one) for alias, one in given.items()
        } | self.sections.litellm_settings.model_alias_map

    def resolved(self, value: Any) -> Any:
        """The value, or that of the variable that it names. Raises `UnsetVariableError`."""
        if not (isinstance(value, str) and value.startswith(_VARIABLE)):
            return value
        if not (found := self.environment.get(name := value.removeprefix(_VARIABLE))):
            raise UnsetVariableError(name)
        return found

    def credential(self, name: str) -> Fields | None:
        found = (one for one in self.sections.credential_list if one.credential_name == name)
        return next((one.credential_values for one in found), None)

    def fallbacks_of(self, model: str) -> list[str]:
        own: dict[str, list[str]] = {}
        for settings in (self.sections.litellm_settings, self.sections.router_settings):
            own |= {"*": settings.default_fallbacks} if settings.default_fallbacks else {}
            for entry in reversed(settings.fallbacks):
                lists = {"*": [entry]} if isinstance(entry, str) else entry
                own |= {name: list(map(_name, names)) for name, names in lists.items()}
        names = (self.aliases.get(name, name) for name in own.get(model, own.get("*", [])))
        return [name for name in dict.fromkeys(names) if name != model]

    def margin_of(self, provider: str) -> tuple[Fraction, bool]:
        """What LiteLLM adds to a cost, as a share of it, and whether it also adds a fee for each request."""
        margins = self.sections.litellm_settings.cost_margin_config
        margin = margins.get(provider, margins.get("global", 0))
        if isinstance(margin, _Margin):
            return exact(margin.percentage), bool(margin.fixed_amount)
        return exact(margin), False


def _name(model: str | _Alias) -> str:
    return model if isinstance(model, str) else model.model
