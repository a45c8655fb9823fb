"""What a reply is made of: reasoning, text and tool calls."""

import secrets
from collections.abc import Iterable
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

PartKind = Literal["reasoning", "text", "call"]


class ReplyPart(Struct, frozen=True, omit_defaults=True, gc=False):
    """All or some of a block of a reply. A call's `text` is its arguments, and its first part has its id."""

    kind: PartKind
    text: str
    call_id: str = ""
    name: str = ""

    @classmethod
    def new_call(cls, name: str) -> Self:
        return cls("call", "", f"call_{secrets.token_hex(12)}", name)

    def continues(self, earlier: "ReplyPart") -> bool:
        return self.kind == earlier.kind and not self.call_id


def whole_blocks(parts: Iterable[ReplyPart]) -> list[ReplyPart]:
    runs: list[list[ReplyPart]] = []
    for part in parts:
        if runs and part.continues(runs[-1][0]):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [replace(run[0], text="".join([part.text for part in run])) for run in runs]
