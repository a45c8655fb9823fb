"""Finds the markers of a reply in its text, by patterns that Python and llguidance read alike."""

import re

SPACE = " \t\r\n"

SHORT_ID, INDEX = "{id}", "{index}"
WILDCARDS = {SHORT_ID: "[A-Za-z0-9]{9}", INDEX: "[0-9]{1,6}"}
"""What a model may write as it likes within a marker. It is never read."""

Spellings = tuple[str, ...]
"""The ways in which models write one piece of a format, with the usual one first."""

_WILDCARD = re.compile(f"({'|'.join(map(re.escape, WILDCARDS))})")


def pattern_of(spellings: Spellings) -> str:
    """A regular expression that matches any of the spellings."""
    each = (
        "".join(WILDCARDS.get(piece) or escaped(piece) for piece in _WILDCARD.split(one)) for one in spellings
    )
    return f"(?:{'|'.join(each)})"


def escaped(text: str) -> str:
    """`text` as a regular expression on one line."""
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda found: f"\\x{ord(found[0]):02x}", text)


def without_start_of(marker: str, text: str) -> str:
    """`text` without an ending that may become `marker`."""
    begun = next((size for size in range(len(marker), 0, -1) if text.endswith(marker[:size])), 0)
    return text[: len(text) - begun]
