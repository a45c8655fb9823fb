"""The items of a response's input and output, reduced to what a prompt can show."""

from typing import Any, Literal, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from saltgate.engine.text.chat import Json
from saltgate.engine.text.parts import PartKind, ReplyPart
from saltgate.gateway.dialects.fields import required
from saltgate.gateway.dialects.openai.caching import Markable
from saltgate.gateway.dialects.unsupported import not_text

ItemRole = Literal["system", "developer", "user", "assistant"]
ItemKind = ItemRole | Literal["reasoning", "function_call", "function_call_output"]

_TEXT_TYPES = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
_KINDS: dict[PartKind, ItemKind] = {"text": "assistant", "reasoning": "reasoning", "call": "function_call"}
_ID_PREFIXES = {"reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}


class Item(Struct, frozen=True, omit_defaults=True):
    """An item of input or output, also as it is stored. A call's one text is its arguments."""

    kind: ItemKind
    texts: list[str]
    call_id: str = ""
    name: str = ""
    id: str = ""

    @classmethod
    def of(cls, part: ReplyPart, response_id: str, number: int) -> Self:
        return cls(_KINDS[part.kind], [part.text], part.call_id, part.name).named(response_id, f"o{number}")

    def named(self, response_id: str, position: str) -> Self:
        """The item with an id that names its response, so `item_reference` needs no table of its own."""
        prefix = _ID_PREFIXES.get(self.kind, "msg")
        return (
            self if self.id else replace(self, id=f"{prefix}_{response_id.removeprefix('resp_')}_{position}")
        )

    def wire(self, status: str = "completed") -> Json:
        head = {"id": self.id, "type": self.kind, "status": status}
        if self.kind == "function_call":
            return head | {"call_id": self.call_id, "name": self.name, "arguments": "".join(self.texts)}
        if self.kind == "function_call_output":
            return head | {"call_id": self.call_id, "output": "\n".join(self.texts)}
        content = [self.wire_part(text) for text in self.texts]
        if self.kind == "reasoning":
            return head | {"summary": [], "content": content}
        return head | {"type": "message", "role": self.kind, "content": content}

    def wire_part(self, text: str) -> Json:
        if self.kind == "assistant":
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        return {"type": "reasoning_text" if self.kind == "reasoning" else "input_text", "text": text}


def response_id_of(item_id: str) -> str:
    return f"resp_{item_id.partition('_')[2].partition('_')[0]}"


class InputPart(Markable, frozen=True):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None

    def content(self, path: str) -> str:
        if self.type not in _TEXT_TYPES:
            raise not_text(f"{path}.type", self.type)
        name = "refusal" if self.type == "refusal" else "text"
        return str(required(getattr(self, name), f"{path}.{name}"))


class InputItem(Markable, frozen=True):
    type: str | None = None
    id: str | None = None
    role: ItemRole | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    output: str | list[InputPart] | InputPart | None = None  # a hosted tool's is one part

    @property
    def referred_id(self) -> str | None:
        is_bare = self.type is None and self.role is None
        return self.id if self.type == "item_reference" or is_bare else None

    @property
    def parts(self) -> tuple[str, list[InputPart]]:
        """The item's content parts, and the name of the field that they are in."""
        name = "output" if self.type == "function_call_output" else "content"
        name = "summary" if self.type == "reasoning" and not self.content else name
        if isinstance(given := getattr(self, name), InputPart):
            return name, [given]
        return name, [InputPart(text=given)] if isinstance(given, str) else given or []

    def item(self, path: str) -> Item:
        if self.type == "function_call":
            arguments = required(self.arguments, f"{path}.arguments")
            text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
            return Item("function_call", [text], self._call_id(path), required(self.name, f"{path}.name"))
        if self.type == "item_reference":
            required(self.id, f"{path}.id")
        if self.type not in (None, "message", "reasoning", "function_call_output"):
            raise not_text(f"{path}.type", self.type)
        name, parts = self.parts
        texts = [part.content(f"{path}.{name}[{number}]") for number, part in enumerate(parts)]
        if self.type == "reasoning":
            return Item("reasoning", texts)
        required(getattr(self, name), f"{path}.{name}")
        if self.type == "function_call_output":
            return Item("function_call_output", texts, self._call_id(path))
        return Item(required(self.role, f"{path}.role"), texts or [""])

    def _call_id(self, path: str) -> str:
        return required(self.call_id, f"{path}.call_id")
