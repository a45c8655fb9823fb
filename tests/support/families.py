"""Small chat templates with each family's format for calls and its strictness, and replies in that format."""

from dataclasses import dataclass

from saltgate.engine.text.layout import BARE, GRANITE, LISTED, NAMED, PARAMETERS, TAGGED, CallFormat

SCHEMA = {
    "type": "object",
    "properties": {"zip": {"type": "string"}, "days": {"type": "array", "items": {"type": "integer"}}},
    "required": ["zip"],
}
CALLS = [("weather", {"zip": "8001", "days": [1, 2]}), ("weather_map", {"zip": 'é "}]\n'})]

_ONE, _TWO = '{"zip": "8001", "days": [1, 2]}', '{"zip": "é \\"}]\\n"}'


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


def _alternating(speakers):
    wrong = "m.role != loop.cycle('user', 'assistant')"
    return "{% for m in " + speakers + " %}" + _refuse(wrong) + "{% endfor %}"


def _turns(calls, check=""):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}"
        + check
        + "<|turn|>{{ m.role }} {{ m.tool_call_id }}={{ m.content }}"
        + "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        + calls
        + "{% endfor %}<|end|>{% endfor %}:"
    )


_SPLIT = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
)
_PLAIN = _alternating("rest") + "{{ system }}{% for m in rest %}<|turn|>{{ m.content }}<|end|>{% endfor %}:"
_SPEAKERS = _alternating("rest if m.role != 'tool' and not m.tool_calls")
_SHORT_IDS = _refuse("m.role == 'tool' and m.tool_call_id | length != 9")
_SHORT_ID = _refuse("c.id | length != 9")
_NAME_AND_ARGUMENTS = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'


def _listed(space):
    """It shows the system text only in a user's turn that comes last."""
    return (
        _SPLIT
        + _SPEAKERS
        + "{{ tools | tojson if tools }}{% for m in rest %}"
        + _SHORT_IDS
        + "<|turn|>{{ m.role }} {{ m.tool_call_id }}="
        + "{{ system + '\\n\\n' if system and loop.last and m.role == 'user' }}{{ m.content }}"
        + "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        + _SHORT_ID
        + f"{{{{ '[TOOL_CALLS]{space}[' if loop.first else ', ' }}}}{_NAME_AND_ARGUMENTS}"
        + ', "id": "{{ c.id }}"}{{ "]" if loop.last }}{% endfor %}<|end|>{% endfor %}:'
    )


@dataclass(frozen=True)
class Family:
    """`script` is a reply with `text` and `calls`, as tokens. Those in `control` are control tokens."""

    format: CallFormat
    template: str
    script: list
    control: tuple = ()
    text: str = ""
    count: int = 2

    @property
    def reply(self):
        return "".join(self.script)

    @property
    def calls(self):
        return CALLS[: self.count]


_TAGGED_REPLY = [TAGGED.write("weather", _ONE), "\n" + TAGGED.write("weather_map", _TWO)]
_LIST = [f'{{"name": "weather", "arguments": {_ONE}', f'}}, {{"name": "weather_map", "arguments": {_TWO}']
_LLAMA = _turns(
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    _refuse("m.tool_calls and m.tool_calls | length > 1"),
)

FAMILIES = {
    "llama": Family(BARE, _LLAMA, [f'{{"name": "weather", "parameters": {_ONE}}}'], count=1),
    "llama-python-tag": Family(
        BARE,
        _LLAMA,
        [
            "<|python_tag|>",
            '{"type": "function", "name": "weather", "parameters": {"zip": "80',
            _ONE[11:] + "}",
        ],
        ("<|python_tag|>",),
        count=1,
    ),
    "mistral-7b": Family(
        LISTED, _listed(" "), ["[TOOL_CALLS]", f" [{_LIST[0]}", _LIST[1] + "}]"], ("[TOOL_CALLS]",)
    ),
    "mistral-nemo": Family(
        LISTED,
        _listed(""),
        ["[TOOL_CALLS]", f'[{_LIST[0]}, "id": "a1B2c3D4e"', _LIST[1], ', "id": "000000000"}]'],
    ),
    "mistral-small": Family(
        NAMED,
        _SPLIT
        + _SPEAKERS
        + _turns(
            _SHORT_ID + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
            _SHORT_IDS,
        ),
        [
            *("So.", "[TOOL_CALLS]", "weather", "[CALL_ID]", "a1B2c3D4e", "[ARGS]", _ONE[:11]),
            f"{_ONE[11:]}[TOOL_CALLS]weather_map[ARGS]{_TWO}",
        ],
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        "So.",
    ),
    "ministral": Family(
        NAMED,
        _SPLIT + _SPEAKERS + _turns("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        [f"[TOOL_CALLS]weather[ARGS]{_ONE}[TOOL_CALLS]weather_map[ARGS]{_TWO}"],
    ),
    "mixtral": Family(TAGGED, "{% set rest = messages %}" + _PLAIN, [" ", *_TAGGED_REPLY]),
    "gemma": Family(TAGGED, _SPLIT + _PLAIN, ["So.\n", *_TAGGED_REPLY], text="So."),
    "granite": Family(
        GRANITE,
        "{{ 'Reply with <|tool_call|> and a list.' if tools }}" + _turns(""),
        ["<|tool_call|>", f"[{_LIST[0]}", _LIST[1] + "}]"],
        ("<|tool_call|>",),
    ),
    "qwen3": Family(TAGGED, _turns("<tool_call>\n" + _NAME_AND_ARGUMENTS + "}\n</tool_call>"), _TAGGED_REPLY),
    "qwen3.5": Family(
        PARAMETERS,
        _turns(
            "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
            "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
            _refuse("m.role == 'system' and not loop.first"),
        ),
        [
            "So.\n\n<tool_call>\n<function=weather>\n<parameter=zip>\n80",
            "01\n</parameter>\n<parameter=days>\n[1",
            ", 2]\n</parameter>\n</function>\n</tool_call>",
            "\n<tool_call>\n<function=weather_map>\n<parameter=zip>\né",
            ' "}]\n\n</parameter>\n</function>\n</tool_call>',
        ],
        text="So.",
    ),
}
