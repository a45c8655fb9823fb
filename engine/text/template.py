"""A checkpoint's chat template, run in Jinja's sandbox with the names that templates expect."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine.checkpoint import Checkpoint
from engine.errors import ModelError

Message = Mapping[str, str]


def read_template(checkpoint: Checkpoint) -> str | None:
    if (file := checkpoint.folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig")
    source = checkpoint.read_json("tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        source = next((named["template"] for named in source if named["name"] == "default"), None)
    return source or None


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        try:
            self._template = environment.from_string(source, globals={**named_tokens, **helpers})
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"the chat template has an error on line {error.lineno}: {error}") from error

    def render(self, messages: Sequence[Message]) -> str:
        """The prompt that asks for the assistant's next turn. Raises `jinja2.TemplateError`."""
        return self._template.render(
            messages=messages, add_generation_prompt=True, tools=None, documents=None
        )


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which models were not trained on.
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().astimezone().strftime(pattern)
