"""Warnings about a change that is allowed, but is probably a mistake."""

from msgspec import Struct


class ChangeWarning(Struct, frozen=True):
    """`kind` is for programs and `message` for people."""

    kind: str
    message: str
