"""What an import tells the operator. It has names and no ids, so a dry run's is the same."""

from collections import defaultdict

from msgspec import Struct, field


class Outcome(Struct):
    """The models, tenants or keys of an import, by name. Those that were `already_here` are not changed."""

    added: list[str] = []
    already_here: list[str] = []
    left_out: list[str] = []


class Difference(Struct, frozen=True):
    difference: str
    applies_to: list[str]


class Report(Struct):
    """`needs_price` has the models with no list price in USD, or with only a starter price."""

    models: Outcome = field(default_factory=Outcome)
    tenants: Outcome = field(default_factory=Outcome)
    keys: Outcome = field(default_factory=Outcome)
    needs_price: list[str] = []
    differences: list[Difference] = []


class Differences:
    """What has no equal here. Each is said once, with all that it applies to. None may quote a secret."""

    def __init__(self) -> None:
        self._subjects: defaultdict[str, dict[str, None]] = defaultdict(dict)

    def add(self, subject: str, difference: str) -> None:
        self._subjects[difference][subject] = None

    def listed(self) -> list[Difference]:
        return [Difference(text, list(subjects)) for text, subjects in self._subjects.items()]
