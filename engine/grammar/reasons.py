"""Puts the compiler's errors as predicates, such as "leaves no valid value"."""

import re

TOO_COMPLEX = "is too complex"
TOO_LARGE = "is too large"

_REASONS = {
    "Unsatisfiable": "leaves no valid value",
    "circular references": "closes a loop of references that has other keywords beside them",
    "patternProperty regexes": "has patterns that may match the same key",
    "min/maxProperties": "cannot count optional keys",
    "schema too large": TOO_LARGE,
    "grammar size": TOO_LARGE,
    "Unicode property": "has an unknown Unicode property",
}
_LOCATED = re.compile(r"(?:(?:at )?(\d+)\(\d+\): )+")  # the last is the innermost


def reason_for(error: str) -> str:
    return next((reason for sign, reason in _REASONS.items() if sign in _cause(error)), TOO_COMPLEX)


def quoted(error: str) -> str:
    """The compiler's own words, which suit a grammar that the caller wrote for it."""
    located = _LOCATED.match(error)
    cause = " ".join(
        word for word in _cause(error[located.end() if located else 0 :]).split() if word.strip("^")
    )
    return f"has a mistake{f' in line {located[1]}' if located else ''}: {cause[:300]}"


def _cause(error: str) -> str:
    """An error without its quotation of the grammar."""
    return re.split(r"\n +\d+ \| |\n<state>", error, maxsplit=1)[0]
