"""Gives each cell of a table its column's heading, which it shows on a phone, where a row is a block."""

import re
from collections.abc import Sequence

from markupsafe import Markup, escape

# The rows come from our templates, in which users' text is escaped. So only a real tag matches.
_TAG = re.compile(r"<(tr|th|td)\b([^>]*)>(\s*</td>)?")
_SPAN = re.compile(r'colspan="(\d+)"')


def labelled(rows: str, headings: Sequence[str]) -> Markup:
    """The rows with a `data-label` on each cell that has content and one visible heading."""
    column = 0

    def label(tag: re.Match[str]) -> str:
        nonlocal column
        name, attributes, is_empty = tag.groups()
        if name == "tr":
            column = 0
            return tag[0]
        span = int(found[1]) if (found := _SPAN.search(attributes)) else 1
        above, column = headings[column : column + span], column + span
        if is_empty:
            return f"<td{attributes}></td>"
        if name == "th" or len(above) != 1 or above[0].startswith("!"):
            return tag[0]
        return f'<td{attributes} data-label="{escape(above[0].lstrip("#"))}">'

    return Markup(_TAG.sub(label, rows))
