"""The tools of one conversation: those that its request lists, and those that messages load or withdraw."""

import json
import re
from dataclasses import replace
from typing import Literal

from saltgate.engine.text.chat import Json, Tool, ToolChoice
from saltgate.gateway.errors import ApiError, invalid
from saltgate.gateway.omissions import Omissions

MAX_TOOLS = 1024

ToolOrigin = Literal["listed", "deferred", "found"]
"""Whether the request's list has a tool, has it only for a message to load, or a message defines it."""

_MOST_DEFINITIONS = 4 * MAX_TOOLS
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_NO_PARAMETERS: Json = {"type": "object", "properties": {}}
_NO_HOSTED_TOOLS = "There are no hosted or built-in tools here, only those that the caller defines and runs."


class ToolSet:
    def __init__(self, omissions: Omissions) -> None:
        self.by_name: dict[str, Tool] = {}
        self._omissions = omissions
        self._deferred: set[str] = set()  # by the request's list
        self._found: set[str] = set()  # in messages, and not in the list
        self._declared: dict[str, Tool] = {}  # by messages
        self._withdrawn: set[str] = set()
        self._skipped_kinds: set[str] = set()
        self._definitions = 0

    @property
    def unlisted(self) -> set[str]:
        """The tools that the prompt does not begin with. A deferred one is listed if nothing can load it."""
        if not (self._deferred or self._found):
            return set()
        is_search_hosted = any(kind.startswith("tool_search") for kind in self._skipped_kinds)
        can_load = len(self.by_name) > len(self._deferred | self._found) and not is_search_hosted
        return (self._deferred if can_load else set()) | (self._found & self._declared.keys())

    def add(
        self,
        name: str,
        description: str | None,
        schema: Json | None,
        *,
        strict: bool,
        params: tuple[str, str],
        origin: ToolOrigin = "listed",
    ) -> None:
        """Adds a tool. `params` are the fields that its name and its schema came from.

        One that was found may replace an earlier one, since two searches can find the same.
        """
        name_param, schema_param = params
        self._definitions += 1
        if not _TOOL_NAME.fullmatch(name):
            raise invalid(name_param, f"'{name_param}' takes 1 to 128 letters, digits and _ . : / -.")
        if (is_known := name in self.by_name) and origin != "found":
            raise invalid(name_param, f"'{name_param}' is {name!r}, and so is the name of an earlier tool.")
        if (len(self.by_name) == MAX_TOOLS and not is_known) or self._definitions > _MOST_DEFINITIONS:
            raise invalid(name_param, f"A request may have at most {MAX_TOOLS:,} tools.")
        if schema and schema.get("type", "object") != "object":
            raise invalid(schema_param, f"'{schema_param}' must be a schema of the type 'object'.")
        self.by_name[name] = Tool(name, description, schema or _NO_PARAMETERS, strict, schema_param)
        if origin != "listed" and not is_known:
            (self._found if origin == "found" else self._deferred).add(name)

    def skip(self, kind: str, param: str) -> None:
        """Leaves out a tool that its provider would run or define. The model was free not to call it."""
        self._skipped_kinds.add(kind)
        self._omissions.add(param, f"The tool of type {kind[:50]!r} is not offered. {_NO_HOSTED_TOOLS}")

    def is_found(self, name: str) -> bool:
        return name in self._found

    def load(self, name: str) -> str | None:
        """The text that tells the model of a tool, if there is one by that name."""
        if (tool := self.by_name.get(name)) is None:
            return None
        self._withdrawn.discard(name)
        earlier, self._declared[name] = self._declared.get(name), tool
        is_shown = name not in self._deferred and name not in self._found
        if is_shown or earlier is tool or (earlier and earlier.declaration == tool.declaration):
            return f"The tool {name} is available."
        return f"This tool is now available: {json.dumps(tool.declaration['function'], ensure_ascii=False)}"

    def withdraw(self, name: str) -> str | None:
        if name not in self.by_name:
            return None
        self._withdrawn.add(name)
        return f"The tool {name} is no longer available."

    def checked(self, choice: ToolChoice, param: str) -> ToolChoice:
        """The choice among the tools that are left. Raises `ApiError` if it demands one that is not."""
        hint = f" {_NO_HOSTED_TOOLS}" if self._skipped_kinds else ""
        for name in choice.names:
            if name not in self.by_name or name in self._withdrawn:
                raise invalid(param, f"'{param}' names {name[:128]!r}, which is not a given tool.{hint}")
        if choice.mode == "required" and len(self.by_name) == len(self._withdrawn):
            raise invalid(param, f"'{param}' requires a call, but no tools are given.{hint}")
        if choice.names or not self._withdrawn:
            return choice
        left = [name for name in self.by_name if name not in self._withdrawn]
        return replace(choice, names=left) if left else replace(choice, mode="none")


def origin_of_tool(*, is_found: bool, is_deferred: bool | None) -> ToolOrigin:
    return "found" if is_found else "deferred" if is_deferred else "listed"


def not_a_function(param: str, kind: str) -> ApiError:
    message = f"The tool type {kind[:50]!r} at '{param}' is not supported. {_NO_HOSTED_TOOLS}"
    return ApiError(400, "unsupported_parameter", message, param=param)
