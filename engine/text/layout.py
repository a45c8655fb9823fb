"""How a model marks its reasoning and its tool calls in a reply. `formats` has each family's way."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, astuple, dataclass

from saltgate.engine.text.notations import JSON, Notation
from saltgate.engine.text.patterns import INDEX, Spellings, escaped, pattern_of

NAME_ENDS = r'"\[<>{\s'  # characters that come after a tool's name in some format


@dataclass(frozen=True)
class CallFormat:
    """How a model writes tool calls: `trigger`, an opening, calls with `separator` between, `closing`.

    A call is a head around the tool's name, the arguments in their `notation`, and a tail. Without a
    separator, a reply has one call at most. Unless the format `needs_trigger`, a reply that begins with a
    head is a call too. Text before calls is put `around_text`. `call_id` is the form of the ids that the
    model expects in its prompt, if it has one. If it `ends_reasoning`, the model may go from its reasoning
    into calls without closing it. Other models write their trigger there when they only plan a call.
    """

    trigger: str
    before_name: Spellings
    after_name: Spellings
    tails: Spellings
    separator: str | None
    _: KW_ONLY
    other_triggers: Spellings = ()
    openings: Spellings = ("",)
    closing: str = ""
    notation: Notation = JSON
    needs_trigger: bool = True
    around_text: tuple[str, str] = ("", "")
    call_id: str = ""
    ends_reasoning: bool = False

    @property
    def triggers(self) -> Spellings:
        return self.trigger, *self.other_triggers

    @property
    def triggers_in_reasoning(self) -> Spellings:
        return self.triggers if self.ends_reasoning else ()

    @property
    def start(self) -> str:
        """What a turn's calls begin with in a prompt: the trigger, or else a head's first character."""
        return self.trigger if self.trigger and self.needs_trigger else self.before_name[0][0]

    @property
    def pieces(self) -> list[str]:
        """All its own text, in which are the markers that a reply must show."""
        around_name = *self.openings, *self.before_name, *self.after_name
        return [*self.triggers, *around_name, *astuple(self.notation), *self.tails, self.closing]

    def heads_for(self, name: str) -> list[str]:
        return [f"{before}{name}{after}" for before in self.before_name for after in self.after_name]

    def head_pattern(self, name: str | None = None) -> str:
        """A pattern for a call's head. Without a `name`, its group takes any."""
        name_pattern = f"([^{NAME_ENDS}]+)" if name is None else escaped(name)
        return pattern_of(self.before_name) + name_pattern + pattern_of(self.after_name)

    def write(self, name: str, arguments: str) -> str:
        """One call, in the usual spelling."""
        return self.write_all([(name, arguments)])

    def write_all(self, calls: Iterable[tuple[str, str]]) -> str:
        """A turn's calls, from the name and the arguments of each."""
        opening = (self.trigger if self.needs_trigger else "") + self.openings[0]
        written = (
            self.heads_for(name)[0].replace(INDEX, str(index)) + arguments + self.tails[0]
            for index, (name, arguments) in enumerate(calls)
        )
        return opening + (self.separator or "").join(written) + self.closing


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning is at the start of a reply, from `opening` to `closing`.

    A model that has an `answer` marker writes it before its text. `efforts` are the levels that it knows,
    from the least, where its template would show any word. If it `recurs`, the model may write either marker
    again within its text.
    """

    opening: str
    closing: str
    answer: str = ""
    efforts: tuple[str, ...] = ()
    recurs: bool = False

    @property
    def pieces(self) -> list[str]:
        return [self.opening, self.closing, self.answer]

    def is_in(self, text: str) -> bool:
        return self.opening in text or self.closing in text
