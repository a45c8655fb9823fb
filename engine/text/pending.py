"""Work that is done in two parts, so that its caller can choose where the second one runs."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
U = TypeVar("U")


class Pending(NamedTuple, Generic[T]):
    """A result for which `finish` has yet to tokenize `new_bytes` of text."""

    new_bytes: int
    finish: Callable[[], T]

    def then(self, change: Callable[[T], U]) -> "Pending[U]":
        return Pending(self.new_bytes, lambda: change(self.finish()))


def ready(result: T) -> Pending[T]:
    return Pending(0, lambda: result)


def all_of(pending: Sequence[Pending[T]]) -> Pending[list[T]]:
    return Pending(sum(one.new_bytes for one in pending), lambda: [one.finish() for one in pending])
