"""The names that data sets give to the column or key of their prompts."""

import re
import unicodedata
from collections.abc import Iterable

from saltgate.billing.core.errors import InvalidInputError

# A name counts only if the file has none from an earlier line.
_NAMES = (
    {"prompt", "user prompt", "prompt text"},
    {"instruction", "question", "query", "queries", "user message"},
    {"message", "conversation", "chat", "dialogue"},
    {"input", "user", "human", "request"},
    {"text", "content"},
    {"turn"},
)


def plain(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).lower()))


def prompt_field(names: Iterable[str], wanted: str | None = None) -> str | None:
    """The one of a header's or a record's names that holds the prompt, if any does."""
    spellings = [(name, plain(name)) for name in names]
    for known in [{plain(wanted)}] if wanted else _NAMES:
        found = [
            name for name, own in spellings if own in known or (not wanted and own.removesuffix("s") in known)
        ]
        if len(found) > 1:
            raise InvalidInputError(
                f"Both {found[0]!r} and {found[1]!r} could hold the prompts; choose one with --column."
            )
        if found:
            return found[0]
    return None


def with_input(field: str, values: dict[str, object]) -> object:
    """A field's value. An instruction is followed by its input, as in Alpaca's format."""
    given = next((value for name, value in values.items() if plain(name) in ("input", "context")), None)
    if (
        plain(field).removesuffix("s") == "instruction"
        and isinstance(values[field], str)
        and isinstance(given, str)
    ):
        return f"{values[field]}\n\n{given}".strip()
    return values[field]
