"""What a request is served without, gathered from parsing to execution so that its reply can name it all."""

import re
from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any, NamedTuple

from saltgate.engine.ignored import Ignored
from saltgate.engine.text.chat import Json
from saltgate.gateway.errors import unsupported

MOST_NAMED = 64

_INDEX = re.compile(r"\[\d+\]")
_LONGEST_PARAM = 200
_MOST_ATTEMPTS = 20_000


class ExtraField(NamedTuple):
    """A request's field that Saltgate lacks. If it `is_binding`, it changes the reply or the bill.

    One that `is_recorded` has its effect here, and is extra only in that an upstream may take it too.
    """

    param: str
    value: Any
    is_binding: bool
    is_recorded: bool = False


class Omissions:
    """`extra_fields` are by name, and wait until the backend is known, since an upstream may take them."""

    def __init__(self) -> None:
        self.extra_fields: dict[str, ExtraField] = {}
        self._named: dict[tuple[str, str], Ignored] = {}
        self._attempts = 0

    @property
    def ignored(self) -> list[Ignored]:
        return list(self._named.values())

    @property
    def is_full(self) -> bool:
        """Whether no more is named. Repeats count too, or a body of them would hold the worker up."""
        return len(self._named) == MOST_NAMED or self._attempts > _MOST_ATTEMPTS

    def add(self, param: str, reason: str) -> None:
        """Names a part of the request. Of those that differ only in an index, the first stands for all."""
        if not self.is_full:
            self._attempts += 1
            param = param[:_LONGEST_PARAM]
            self._named.setdefault((_INDEX.sub("", param), reason), Ignored(param, reason))

    def keep_first(self, count: int) -> None:
        """Forgets what was named later, for a member that did not serve the request after all."""
        self._named = dict(islice(self._named.items(), count))

    def add_all(self, ignored: Iterable[Ignored]) -> None:
        for one in ignored:
            self.add(one.param, one.reason)

    def add_unknown(self, field: ExtraField) -> None:
        """Refuses a field that is binding, and names any other that asks for something."""
        if field.is_binding:
            raise unsupported(field.param)
        if field.value in (None, "", [], {}):
            self._attempts += 1
        else:
            self.add(field.param, "This field has no effect here.")

    def add_recorded(self, name: str, value: object) -> None:
        """Keeps a field that Saltgate records, for an upstream that is set to be passed it."""
        if value is not None:
            self.extra_fields[name] = ExtraField(name, value, is_binding=False, is_recorded=True)

    def fields_to_pass(self, names: Collection[str]) -> Json:
        """The extra fields that have one of the `names`. Each other is refused or named."""
        passed = {}
        for name, field in self.extra_fields.items():
            if name not in names:
                if not field.is_recorded:
                    self.add_unknown(field)
            elif field.value is not None:
                passed[name] = field.value
        return passed
