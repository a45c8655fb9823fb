"""From the ways in which LiteLLM names the models that a key may use, to served names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from saltgate.billing.models.schemas import ModelDefinition
from saltgate.gateway.importing.litellm.config import Config
from saltgate.gateway.importing.litellm.values import converted, one_line

_ALL = frozenset(("*", "all-proxy-models", "all-team-models"))
_NONE = "no-default-models"


class ModelNames:
    """Knows a model that was left out too, so that its keys may use it once the operator adds it."""

    def __init__(self, config: Config, here: Iterable[ModelDefinition]) -> None:
        self._served = {
            name: name for name in (one_line(one.model_name) for one in config.sections.model_list)
        }
        self._served |= {alias: one_line(name) for alias, name in config.aliases.items()}
        served_here = {name: model.name for model in here for name in (model.name, *model.aliases)}
        self._served = {name: served_here.get(one, one) for name, one in self._served.items()} | served_here
        self._groups: defaultdict[str, list[str]] = defaultdict(list)
        for deployment in config.sections.model_list:
            name, groups = one_line(deployment.model_name), deployment.model_info.get("access_groups", [])
            for group in converted(groups, list[str], f"model {name}: model_info.access_groups"):
                self._groups[group].append(name)

    @property
    def every_model(self) -> frozenset[str]:
        return frozenset(name for name in self._served.values() if "*" not in name)

    def allowed(self, entries: Sequence[str], note: Callable[[str], None]) -> frozenset[str] | None:
        """`None` is every model. A team's own list holds on its tenant, so its keys need no copy."""
        if _NONE in entries:
            return frozenset()
        if not entries or _ALL.intersection(entries):
            return None
        names: list[str] = []
        for entry in entries:
            if entry in self._groups or "*" in entry:
                note("An access group or a wildcard becomes the models whose names it covers now.")
            for name in self._groups.get(entry, [one_line(entry)]):
                names += self._matching(name) if "*" in name else [name]
        return frozenset(self._served.get(name, name) for name in names if name and "*" not in name)

    def limited(self, entry: str) -> set[str]:
        """The models that a limit for `entry` applies to. LiteLLM also tries them without their provider."""
        name = one_line(entry)
        alike = {one for known, one in self._served.items() if name in (known, known.partition("/")[2])}
        return alike or {name} - {""}

    def _matching(self, wildcard: str) -> list[str]:
        pattern = re.sub(r"[\[?]", r"[\g<0>]", wildcard)
        return [name for name in self._served if fnmatchcase(name, pattern)]
