"""Turns a file that a person has saved into text."""

from contextlib import suppress

from saltgate.billing.core.errors import InvalidInputError

_UNICODE = "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"


def decode_text(content: bytes, *other_encodings: str) -> str:
    """The text of a file in Unicode, or in one of `other_encodings`. Raises `InvalidInputError` otherwise.

    Nearly any bytes are valid in a code page, so name one only where users' programs are known to write it.
    """
    import chardet  # most commands and workers start faster without it

    found = chardet.detect(
        content,
        include_encodings=(*_UNICODE, *other_encodings),
        no_match_encoding=None,
        max_bytes=len(content) + 1,
    )
    with suppress(UnicodeError):  # the detector forgives a last character that is cut short
        if found["encoding"] and "\0" not in (text := content.decode(found["encoding"])):
            return text
    names = " or ".join(("UTF-8", "UTF-16", *other_encodings))
    raise InvalidInputError(f"The file is not text in {names}; save it as UTF-8.")
