"""Finds out, by probes, which parts of a chat a template can render."""

from dataclasses import dataclass
from typing import Self

from saltgate.engine.text import probes
from saltgate.engine.text.layout import CALL_FORMATS, CallFormat
from saltgate.engine.text.template import ChatTemplate


@dataclass(frozen=True)
class TemplateFeatures:
    """What a template renders by itself. `calls` is the format that it teaches, if we can read that."""

    system: bool
    tools: bool = False
    calls: CallFormat | None = None
    writes_calls: bool = False
    writes_results: bool = False

    @classmethod
    def probe(cls, template: ChatTemplate) -> Self:
        system = "probe_system" in probes.shown(template, [probes.SYSTEM, probes.USER])
        offer = probes.shown(template, [probes.USER], probes.TOOL)
        exchange = probes.shown(template, probes.exchange(probes.ID), probes.TOOL)
        if "probe_description" not in offer:
            return cls(system)
        writes_results = "probe_result" in exchange
        if "probe_call" not in exchange:
            taught = next((one for one in CALL_FORMATS if one.trigger in offer), None)
            return cls(system, True, taught, False, writes_results)
        for known in CALL_FORMATS:
            if any(call in exchange for call in probes.spellings_of_call(known)):
                return cls(system, True, known, True, writes_results)
        return cls(system)  # its instructions would ask for calls that we cannot read
