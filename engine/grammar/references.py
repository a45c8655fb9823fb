"""Finds what a `$ref` refers to. Nothing outside the schema is ever fetched."""

from functools import cache, cached_property
from typing import Any

from saltgate.engine.text.cases import Path, pointed_at
from saltgate.engine.text.chat import Json

_HOLD_VALUES = {"const", "enum", "default", "examples"}


class References:
    """Resolves pointers from the root, and the names that `$id` and `$anchor` give."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self.target = cache(self._target)

    def _target(self, reference: str) -> tuple[Any, Path]:
        """The schema, or `None`, and its path."""
        document, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"#{fragment}", (None, ()))
        root, path = self._named.get(document, (None, ())) if document else (self._root, ())
        target, rest = pointed_at(f"#{fragment}", root)
        return target, path + rest

    @cached_property
    def _named(self) -> dict[str, tuple[Json, Path]]:
        found: dict[str, tuple[Json, Path]] = {}
        due: list[tuple[Any, Path]] = [(self._root, ())]
        while due:
            node, path = due.pop()
            if isinstance(node, dict):
                for keyword, prefix in (("$id", ""), ("id", ""), ("$anchor", "#")):
                    if isinstance(name := node.get(keyword), str):
                        found[prefix + name.removesuffix("#")] = node, path
            children = node.items() if isinstance(node, dict) else enumerate(node)
            due += (
                (one, (*path, step))
                for step, one in children
                if isinstance(one, dict | list) and step not in _HOLD_VALUES
            )
        return found
