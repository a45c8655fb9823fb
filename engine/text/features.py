"""Finds out, by probes, which parts of a chat a template can render."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Self

from saltgate.engine.text import probes
from saltgate.engine.text.formats import CALL_FORMATS
from saltgate.engine.text.layout import CallFormat
from saltgate.engine.text.template import ChatTemplate


@dataclass(frozen=True)
class TemplateFeatures:
    """What a template renders by itself. `calls` is the model's format, if we can read that.

    If it `wants_json_text`, it writes calls only when their arguments are a string. If it
    `writes_text_first`, the text of a turn with calls comes before them.
    """

    system: bool
    tools: bool = False
    calls: CallFormat | None = None
    writes_calls: bool = False
    writes_results: bool = False
    wants_json_text: bool = False
    writes_text_first: bool = False

    @classmethod
    def probe(cls, template: ChatTemplate, markers: Collection[str]) -> Self:
        """`markers` are the control tokens that the template mentions."""

        @cache
        def history(call_id: str, as_text: bool, content: str = "") -> str:
            messages = probes.two_rounds(call_id, as_text=as_text, content=content)
            return probes.rendered(template, messages, probes.TOOL)

        system = "probe_system" in probes.shown(template, [probes.SYSTEM, probes.USER])
        offer = probes.shown(template, [probes.USER], probes.TOOL)
        tools = "probe_description" in offer
        # An exact match comes first, since two formats differ only in their whitespace.
        for as_text, exactly, known in product((False, True), (True, False), CALL_FORMATS):
            prompt = history(call_id := probes.id_for(known), as_text)
            if probes.count_calls(known, prompt, exactly=exactly) == 2:
                before_call = history(call_id, as_text, "probe_beside").partition("probe_call")[0]
                results, text_first = _marks_results(template, as_text), "probe_beside" in before_call
                return cls(system, tools, known, True, results, as_text, text_first)
        if tools and "probe_call" in history(probes.ID, False):
            return cls(system)  # its instructions would ask for calls that we cannot read
        # It writes no calls, or none that are right, but it may name the trigger.
        hints = product((offer, markers), CALL_FORMATS)
        named = next((one for hint, one in hints if one.trigger and one.trigger in hint), None)
        if not (tools or named):
            return cls(system)
        results = any(_marks_results(template, as_text) for as_text in (False, True))
        return cls(system, tools, named, False, results)


def _marks_results(template: ChatTemplate, as_text: bool) -> bool:
    """Whether it shows a result, and not just as the user's words, after which models repeat their call."""
    *before, result = probes.exchange(probes.ID, as_text=as_text)
    as_result, as_user = (
        probes.shown(template, [*before, {**result, "role": role}], probes.TOOL) for role in ("tool", "user")
    )
    return "probe_result" in as_result and as_result != as_user
