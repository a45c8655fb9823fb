"""What a chat template shows by itself."""

from dataclasses import dataclass
from itertools import product
from typing import Self

from engine.text import probes
from engine.text.layout import (
    CALL_FORMATS,
    CALL_ID,
    END_ARGUMENTS,
    END_KEY,
    END_VALUE,
    KEY,
    TAGGED,
    CallFormat,
)
from engine.text.template import ChatTemplate


@dataclass(frozen=True)
class Abilities:
    """`calls` is the format that the template teaches, if we can read that."""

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
            return cls(system, True, TAGGED if TAGGED.trigger in offer else None, False, writes_results)
        for known in CALL_FORMATS:
            if any(call in exchange for call in _probe_calls(known)):
                return cls(system, True, known, True, writes_results)
        return cls(system)  # its instructions would ask for calls that we cannot read


def _probe_calls(calls: CallFormat) -> list[str]:
    """The probe's call in each spelling, without whitespace."""
    trigger = calls.trigger if calls.needs_trigger else ""
    arguments = f"{KEY}probe_key{END_KEY}1{END_VALUE}{END_ARGUMENTS}" if calls.has_tags else '{"probe_key":1}'
    pieces = product([trigger], calls.openings, calls.heads_for("probe_call"), [arguments], calls.tails)
    return ["".join(("".join(one) + calls.closing).replace(CALL_ID, probes.ID).split()) for one in pieces]
