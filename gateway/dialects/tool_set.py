"""The tools of one conversation: those that its request lists, and those that messages load or withdraw."""

import json
import re
from dataclasses import replace

from saltgate.engine.text.chat import Json, Tool, ToolChoice
from saltgate.gateway.errors import ApiError, invalid
from saltgate.gateway.omissions import Omissions

MAX_TOOLS = 1024

_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_NO_PARAMETERS: Json = {"type": "object", "properties": {}}
_NO_HOSTED_TOOLS = "There are no hosted or built-in tools here, only those that the caller defines and runs."


class ToolSet:
    def __init__(self, omissions: Omissions) -> None:
        self.by_name: dict[str, Tool] = {}
        self.loaded: set[str] = set()
        self._omissions = omissions
        self._deferred: set[str] = set()
        self._withdrawn: set[str] = set()
        self._has_skipped = False

    def add(
        self,
        name: str,
        description: str | None,
        schema: Json | None,
        *,
        strict: bool,
        params: tuple[str, str],
        is_deferred: bool = False,
    ) -> None:
        """Adds a tool. `params` are the fields that its name and its schema came from.

        One that `is_deferred` is listed with the others until a message loads it. It may repeat an earlier
        tool, since two searches can find the same, and then the first stands.
        """
        name_param, schema_param = params
        if not _TOOL_NAME.fullmatch(name):
            raise invalid(name_param, f"'{name_param}' takes 1 to 128 letters, digits and _ . : / -.")
        if name in self.by_name:
            if is_deferred:
                return
            raise invalid(name_param, f"'{name_param}' is {name!r}, and so is the name of an earlier tool.")
        if len(self.by_name) == MAX_TOOLS:
            raise invalid(name_param, f"A request may have at most {MAX_TOOLS:,} tools.")
        if schema and schema.get("type", "object") != "object":
            raise invalid(schema_param, f"'{schema_param}' must be a schema of the type 'object'.")
        self.by_name[name] = Tool(name, description, schema or _NO_PARAMETERS, strict, schema_param)
        if is_deferred:
            self._deferred.add(name)

    def skip(self, kind: str, param: str) -> None:
        """Leaves out a tool that its provider would run or define. The model was free not to call it."""
        self._has_skipped = True
        self._omissions.add(param, f"The tool of type {kind[:50]!r} is not offered. {_NO_HOSTED_TOOLS}")

    def load(self, name: str) -> str | None:
        """The text that tells the model of a tool, if there is one by that name."""
        if (tool := self.by_name.get(name)) is None:
            return None
        self._withdrawn.discard(name)
        if name not in self._deferred or name in self.loaded:
            return f"The tool {name} is available."
        self.loaded.add(name)
        return f"This tool is now available: {json.dumps(tool.declaration['function'], ensure_ascii=False)}"

    def withdraw(self, name: str) -> str | None:
        if name not in self.by_name:
            return None
        self._withdrawn.add(name)
        return f"The tool {name} is no longer available."

    def checked(self, choice: ToolChoice, param: str) -> ToolChoice:
        """The choice among the tools that are left. Raises `ApiError` if it demands one that is not."""
        hint = f" {_NO_HOSTED_TOOLS}" if self._has_skipped else ""
        for name in choice.names:
            if name not in self.by_name or name in self._withdrawn:
                raise invalid(param, f"'{param}' names {name[:128]!r}, which is not a given tool.{hint}")
        if choice.mode == "required" and len(self.by_name) == len(self._withdrawn):
            raise invalid(param, f"'{param}' requires a call, but no tools are given.{hint}")
        if choice.names or not self._withdrawn:
            return choice
        left = [name for name in self.by_name if name not in self._withdrawn]
        return replace(choice, names=left) if left else replace(choice, mode="none")


def not_a_function(param: str, kind: str) -> ApiError:
    message = f"The tool type {kind[:50]!r} at '{param}' is not supported. {_NO_HOSTED_TOOLS}"
    return ApiError(400, "unsupported_parameter", message, param=param)
