"""The parts of a grammar that come from the caller: one for each schema or constraint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from saltgate.engine.grammar import reasons
from saltgate.engine.grammar.arguments import ArgumentRules, JsonRules
from saltgate.engine.grammar.patterns.translator import Translator
from saltgate.engine.grammar.schemas import Gaps, SchemaRewriter
from saltgate.engine.ignored import Ignored
from saltgate.engine.text.budget import OverBudgetError
from saltgate.engine.text.cases import Path
from saltgate.engine.text.chat import Json

_LONGEST_STEP = 64  # characters of a key that a path shows


@dataclass(frozen=True)
class Part:
    """The `lines` that define one `rule`, from the request's field `param`.

    A part that has a `fallback` can be given up for that rule. Any other is strict, and must have no `gaps`.
    A schema's part can be written again `without` some of its `keywords`. Its lines may use the rules that
    are `shared` with other parts.
    """

    rule: str
    param: str
    lines: Sequence[str]
    fallback: str | None = None
    gaps: Gaps = field(default_factory=dict)
    keywords: Sequence[Path] = ()
    without: "Callable[[Gaps], Part] | None" = None
    shared: Sequence[str] = ()

    def given_up(self, reason: str) -> "Part":
        lines = [f"{self.rule}: {self.fallback}"] if self.fallback else self.lines
        return replace(self, lines=lines, gaps={(): reason}, keywords=())

    @property
    def flaw(self) -> str:
        """Why the request cannot be served, if this part is strict and has a gap."""
        if self.fallback or not self.gaps:
            return ""
        path, reason = next(iter(self.gaps.items()))
        return f"'{_last_keyword(path)}' at '{_dotted(path)[1:]}' {reason}" if path else f"it {reason}"

    @property
    def is_schema(self) -> bool:
        return self.without is not None

    def reason_for(self, error: str) -> str:
        return reasons.reason_for(error) if self.is_schema else reasons.quoted(error)

    def ignored(self, most: int) -> list[Ignored]:
        return [
            Ignored(
                self.param + _dotted(path),
                f"{'It' if path else 'The schema'} {reason}, and was not enforced.",
            )
            for path, reason in islice(self.gaps.items(), most)
        ]


@dataclass(frozen=True)
class SchemaSource:
    """A caller's schema, and the `notation` of the values that follow it."""

    rule: str
    param: str
    schema: Json
    fallback: str | None = None
    notation: ArgumentRules = field(default_factory=JsonRules)

    def part(self, translator: Translator, omitted: Gaps | None = None) -> Part:
        rewritten = SchemaRewriter(self.schema, translator, omitted or {})
        part = Part(
            self.rule,
            self.param,
            (),
            self.fallback,
            rewritten.gaps,
            rewritten.keywords,
            self._again,
            self.notation.shared,
        )
        try:
            written = self.notation.enforced(self.rule, rewritten, translator)
        except OverBudgetError:
            return part.given_up(
                f"{reasons.TOO_COMPLEX} for a model that does not write its arguments as JSON"
            )
        return replace(part, lines=written.lines, gaps={**rewritten.gaps, **written.gaps})

    def _again(self, omitted: Gaps) -> Part:
        return self.part(Translator(), omitted)


def _dotted(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step[:_LONGEST_STEP]}" for step in path)


def _last_keyword(path: Path) -> str:
    return next((step[:_LONGEST_STEP] for step in reversed(path) if isinstance(step, str)), "")
