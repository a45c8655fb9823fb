"""Scripted sessions for real agents. One model follows them on the engine, and one script as an upstream.

A session is named in the user's request. Its steps are the model's replies: a call, or the last words.
"""

import json
import re
import string

from harness.checkpoints import write_scripted
from tests.support.upstream import Whole

CONTEXT = 131_072
FILE, BEFORE, AFTER = "note.txt", "The sea is sweet.\n", "The sea is salty.\n"
DONE = "It is done."

_PATCH = f"*** Begin Patch\n*** Update File: {FILE}\n@@\n-{BEFORE}+{AFTER}*** End Patch\n"
SESSIONS = {
    "codex": [
        ("exec_command", {"cmd": f"cat {FILE}"}),
        ("goals__get_goal", {}),
        ("exec_command", {"cmd": f"sed -i s/sweet/salty/ {FILE}"}),
    ],
    "freeform": [
        ("exec_command", {"cmd": f"head {FILE}"}),
        ("tool_search", {"query": "get the goal"}),
        ("goals__get_goal", {}),
        ("apply_patch", {"input": _PATCH}),
    ],
    "claude": [
        ("Read", {"file_path": FILE}),
        ("ToolSearch", {"query": "select:CronList"}),
        ("CronList", {}),
        ("Edit", {"file_path": FILE, "old_string": "sweet", "new_string": "salty"}),
    ],
    "opencode": [
        ("read", {"filePath": FILE}),
        ("edit", {"filePath": FILE, "oldString": "sweet", "newString": "salty"}),
    ],
    "weather": [("weather", {"city": "Paris"})],
}

_STEPS = [(name, number) for name, steps in SESSIONS.items() for number in range(len(steps))]
_KEYS = dict(zip(_STEPS, string.ascii_uppercase, strict=False))
_LAST_KEY = ":"
# As Hermes lays tools out. The prompt's last character tells the model which step is next.
_TEMPLATE = """
{%- set now = namespace(cues="", step=0) %}
{%- if tools %}<|turn|>system:Call tools as <tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>
{%- for tool in tools %}{{ tool | tojson }}{% endfor %}<|end|>{% endif %}
{%- for message in messages %}<|turn|>{{ message.role }}:{{ message.content }}
{%- for call in message.tool_calls or [] %}{% set now.step = now.step + 1 %}
{{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
{%- endfor %}<|end|>
{%- for name, cues in CUES %}{% if tools and "Session " + name in message.content %}
{%- set now.cues = cues %}{% endif %}{% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant{{ now.cues[now.step : now.step + 1] or ":" }}{% endif %}"""


def request_for(session):
    return f"Session {session}: correct {FILE}."


def write_model(folder):
    scripts = {_LAST_KEY: [DONE]}
    for number, ((session, step), key) in enumerate(_KEYS.items()):
        name, arguments = SESSIONS[session][step]
        call = json.dumps({"name": name, "arguments": arguments})
        scripts[key] = [f"Step {number}.\n<tool_call>\n{call}\n</tool_call>"]
    keys = [
        [name, "".join(_KEYS[name, step] for step in range(len(steps)))] for name, steps in SESSIONS.items()
    ]
    return write_scripted(folder, scripts, _TEMPLATE.replace("CUES", json.dumps(keys)), context=CONTEXT)


class ScriptedUpstream:
    """Follows a session. If it `overflows`, it refuses a prompt as too long before the last step.

    If it `looks_full`, the usage of the step before that nearly fills the context.
    """

    def __init__(self, session, *, overflows=False, looks_full=False):
        self.steps = list(SESSIONS[session])
        self.refusals = self.summaries = 0
        self._overflows, self._looks_full = overflows, looks_full

    def __call__(self, call):
        prompt_tokens, reason = len(json.dumps(call.body)) // 4, "stop"
        if self._overflows and len(self.steps) == 1 and not self.summaries:
            if not self.refusals or "summar" not in json.dumps(call.body["messages"][-2:]).lower():
                self.refusals += 1
                words = f"request (200000 tokens) exceeds the available context size ({CONTEXT} tokens)"
                return Whole(400, {"error": {"code": 400, "message": words}})
            self.summaries += 1
            deltas = [{"content": "<summary>The file was read.</summary>"}]
        elif self.steps:
            (name, arguments), reason = self.steps.pop(0), "tool_calls"
            pieces = [
                {"name": name},
                *({"arguments": one} for one in re.findall(".{1,7}", json.dumps(arguments))),
            ]
            deltas = [
                {"reasoning_content": "Hm."},
                *({"tool_calls": [{"index": 0, "function": one}]} for one in pieces),
            ]
            prompt_tokens = CONTEXT - 100 if self._looks_full and len(self.steps) == 1 else prompt_tokens
        else:
            deltas = [{"content": DONE}]
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": 9,
            "prompt_tokens_details": {"cached_tokens": 100},
        }
        return [
            *({"choices": [{"delta": delta}]} for delta in deltas),
            {"choices": [{"delta": {}, "finish_reason": reason}]},
            {"choices": [], "usage": usage},
        ]
