"""Fits tools' declarations to a template that takes them apart, and trips over what the APIs allow."""

import json
from dataclasses import dataclass
from typing import Any, Self

from saltgate.engine.text import probes
from saltgate.engine.text.cases import named
from saltgate.engine.text.chat import Json
from saltgate.engine.text.template import ChatTemplate


@dataclass(frozen=True)
class DeclarationConstraints:
    """Whether a tool needs a description, and whether a default among choices must be a string."""

    description: bool
    text_defaults: bool

    @classmethod
    def probe(cls, template: ChatTemplate) -> Self:
        def takes(tool: Json) -> bool:
            return bool(probes.shown(template, [probes.USER], tool))

        return cls(not takes(probes.tool("")), not takes(probes.tool(enum=[1, 2], default=1)))

    def met_by(self, tool: Json) -> Json:
        function = tool["function"]
        if self.description:
            function = function | {"description": function.get("description", "")}
        if self.text_defaults and (listed := named(function["parameters"], "properties")):
            properties = {key: _with_text_default(schema) for key, schema in listed.items()}
            function = function | {"parameters": function["parameters"] | {"properties": properties}}
        return tool | {"function": function}


def _with_text_default(schema: Any) -> Any:
    has_choices = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if not has_choices or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
