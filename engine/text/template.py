"""A checkpoint's chat template, run in Jinja's sandbox with the names that templates expect."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Name, Node
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from saltgate.engine.checkpoints.checkpoint import TEMPLATE_FILES, Checkpoint
from saltgate.engine.errors import ModelError
from saltgate.engine.text.chat import Json, Message

TemplateError = jinja2.TemplateError

_OWN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt", "strftime_now")
_PROBE = "probe_text"
_DICT_ATTRIBUTES = frozenset(dir(dict))


def read_templates(checkpoint: Checkpoint) -> dict[str, str]:
    """A checkpoint's chat templates by name: "default", and in some "tool_use"."""
    files = {name: file for name, file in TEMPLATE_FILES.items() if (checkpoint.folder / file).is_file()}
    if "default" in files:
        return {name: checkpoint.read_text(file) for name, file in files.items()}
    settings = checkpoint.read_json("tokenizer_config.json")
    source = settings.get("chat_template") or checkpoint.read_json("chat_template.json").get("chat_template")
    named = source if isinstance(source, list) else [{"name": "default", "template": source}]
    return {
        one["name"]: one["template"] for one in named if one["name"] in TEMPLATE_FILES and one["template"]
    }


class ChatTemplate:
    """`options` are the variables that it mentions and that a caller may set. Any other is left out."""

    def __init__(self, sources: Mapping[str, str], named_tokens: Mapping[str, str]) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        names = {**named_tokens, "raise_exception": _raise_exception}
        self.source = "".join(sources.values())
        try:
            self._default = environment.from_string(sources["default"], names)
            self._with_tools = environment.from_string(sources.get("tool_use", sources["default"]), names)
            used = (node.name for one in sources.values() for node in environment.parse(one).find_all(Name))
            self.options = set(used) - {*names, *environment.globals, *_OWN_VARIABLES}
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"the chat template has an error on line {error.lineno}: {error}") from error
        self._needs_parts = False
        self._needs_parts = not self.shows(_PROBE, _PROBE) and self.shows(_as_parts(_PROBE), _PROBE)

    def shows(self, content: str | list[Json], expected: str) -> bool:
        """Whether it writes what is `expected` for a user's message with this content."""
        with suppress(TemplateError):
            return expected in self.render([{"role": "user", "content": content}])
        return False

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Json] = (),
        options: Json | None = None,
        now: datetime | None = None,
    ) -> str:
        """The prompt that asks for the assistant's next turn, at the time `now`. Raises `TemplateError`."""
        switches = {name: value for name, value in (options or {}).items() if name in self.options}
        if self._needs_parts:  # as do some templates of models that take images
            messages = [{**message, "content": _as_parts(message["content"])} for message in messages]
        try:
            return (self._with_tools if tools else self._default).render(
                switches,
                messages=messages,
                add_generation_prompt=True,
                tools=tools or None,
                documents=None,
                strftime_now=(now or local_time()).strftime,
            )
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            raise TemplateError(str(error)) from error  # it met a shape that its author did not expect


class _Sandbox(ImmutableSandboxedEnvironment):
    """Gives Jinja's own answers sooner, for the look-ups that a template makes for every message."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (LoopContext, Namespace, str):  # which are neither code nor mutable collections
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _as_parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _to_json(value: object, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which models were not trained on.
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def local_time() -> datetime:
    return datetime.now().astimezone()
