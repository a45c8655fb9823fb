"""Small chat templates with each family's format for calls and its strictness, and replies in that format."""

from dataclasses import dataclass

from saltgate.engine.text import harmony
from saltgate.engine.text.formats import (
    BARE,
    DEEPSEEK_V3,
    DEEPSEEK_V3_1,
    GEMMA_4,
    GLM_4_5,
    GLM_4_7,
    GRANITE,
    KIMI,
    LISTED,
    MISTRAL_THINK,
    NAMED,
    PARAMETERS,
    TAGGED,
    THINK,
    THOUGHT_CHANNEL,
    ReplyLayout,
)
from saltgate.engine.text.layout import CallFormat

SCHEMA = {
    "type": "object",
    "properties": {"zip": {"type": "string"}, "days": {"type": "array", "items": {"type": "integer"}}},
    "required": ["zip"],
}
CALLS = [("weather", {"zip": "8001", "days": [1, 2]}), ("weather_map", {"zip": 'é "}]\n'})]

_ONE, _TWO = '{"zip": "8001", "days": [1, 2]}', '{"zip": "é \\"}]\\n"}'


def layout_of(calls, **state):
    """The layout of a reply with such calls, and with the reasoning that goes with them."""
    reasoning = {harmony.CALLS: harmony.REASONING, GEMMA_4: THOUGHT_CHANNEL, NAMED: MISTRAL_THINK}
    return ReplyLayout(calls, reasoning.get(calls, THINK), **state)


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


def _alternating(speakers):
    wrong = "m.role != loop.cycle('user', 'assistant')"
    return "{% for m in " + speakers + " %}" + _refuse(wrong) + "{% endfor %}"


def _turns(calls, check="", content="m.content", tools="tools"):
    return (
        f"{{{{ {tools} | tojson if {tools} }}}}{{% for m in messages %}}"
        + check
        + f"<|turn|>{{{{ m.role }}}} {{{{ m.tool_call_id }}}}={{{{ {content} }}}}"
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
_UNLESS_CALLS = "m.content if not m.tool_calls"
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
        + "{{ system + '\\n\\n' if system and loop.last and m.role == 'user' }}"
        + "{{ m.content if not m.tool_calls }}"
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
    _UNLESS_CALLS,
)
_GRANITE = "{{ 'Reply with <|tool_call|> and a list.' if tools }}" + _turns("")
_CALLS_BEGIN, _CALLS_END = DEEPSEEK_V3.trigger, DEEPSEEK_V3.closing
_BEGIN, _SEP, _END = DEEPSEEK_V3_1.before_name + DEEPSEEK_V3_1.after_name + DEEPSEEK_V3_1.tails


def _section(opening, call, closing, **options):
    """All of a turn's calls are between two markers."""
    return _turns(f"{{{{ '{opening}' if loop.first }}}}{call}{{{{ '{closing}' if loop.last }}}}", **options)


def _glm(space):
    pair = "<arg_key>{{ key }}</arg_key>" + space + "<arg_value>{{ value }}</arg_value>"
    pairs = "{% for key, value in f.arguments | items %}" + f"{{{{ '{space}' }}}}{pair}" + "{% endfor %}"
    return _turns("<tool_call>{{ f.name }}" + pairs + f"{{{{ '{space}' }}}}</tool_call>")


def _glm_reply(space):
    return [
        f"<tool_call>weather{space}<arg_key>zip</arg_key>{space}<arg_value>80",
        f"01</arg_value>{space}<arg_key>days</arg_key>{space}<arg_value>[1, 2]</arg_value>",
        f"{space}</tool_call>"
        f'{space}<tool_call>weather_map{space}<arg_key>zip</arg_key>{space}<arg_value>é "}}]\n</arg_value>',
        f"{space}</tool_call>",
    ]


_HARMONY = (
    "{% for t in tools or [] %}{{ '// ' + t.function.description }}"
    "{% for p in t.function.parameters.properties.values() if p.enum %}{{ '= ' + p.default }}{% endfor %}"
    "{% endfor %}{{ strftime_now('%d') }} {{ reasoning_effort }}"
    "{% for m in messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list %}"
    "<|start|>{{ m.role }}{% if m.tool_calls %}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}:"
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
            _UNLESS_CALLS,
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
        _GRANITE,
        ["<|tool_call|>", f"[{_LIST[0]}", _LIST[1] + "}]"],
        ("<|tool_call|>",),
    ),
    "granite-3.1": Family(GRANITE, _GRANITE, [f"So.<tool_call>[{_LIST[0]}", _LIST[1] + "}]"], text="So."),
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
    # DeepSeek's show no tools, and take arguments only as text.
    "deepseek-v3": Family(
        DEEPSEEK_V3,
        _section(
            _CALLS_BEGIN,
            _BEGIN + "function" + _SEP + "{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```" + _END,
            _CALLS_END,
            tools="none",
        ),
        [
            f"So.{_CALLS_BEGIN}{_BEGIN}function{_SEP}weather\n```json\n{_ONE}\n```{_END}",
            f"\n{_BEGIN}function{_SEP}weather_map\n```json\n{_TWO}\n```{_END}{_CALLS_END}",
        ],
        text="So.",
    ),
    "deepseek-v3.1": Family(
        DEEPSEEK_V3_1,
        _section(
            _CALLS_BEGIN,
            _BEGIN + "{{ f.name }}" + _SEP + "{{ '' + f.arguments }}" + _END,
            _CALLS_END,
            tools="none",
        ),
        [_CALLS_BEGIN, f"{_BEGIN}weather{_SEP}{_ONE}{_END}{_BEGIN}weather_map{_SEP}{_TWO}{_END}", _CALLS_END],
        (_CALLS_BEGIN, _CALLS_END),
    ),
    "kimi": Family(
        KIMI,
        _section(
            "<|tool_calls_section_begin|>",
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
            "{{ f.arguments | tojson }}<|tool_call_end|>",
            "<|tool_calls_section_end|>",
        ),
        [
            "<|tool_calls_section_begin|>",
            f"<|tool_call_begin|>functions.weather:9<|tool_call_argument_begin|>{_ONE}<|tool_call_end|>",
            f"<|tool_call_begin|>functions.weather_map:10<|tool_call_argument_begin|>{_TWO}<|tool_call_end|>",
            "<|tool_calls_section_end|>",
        ],
    ),
    "glm-4.5": Family(GLM_4_5, _glm("\n"), ["So.\n", *_glm_reply("\n")], text="So."),
    "glm-4.7": Family(GLM_4_7, _glm(""), _glm_reply("")),
    "gemma-4": Family(
        GEMMA_4,
        _turns(
            "<|tool_call>call:{{ f.name }}{{ '{' }}{% for key, value in f.arguments | items %}"
            "{{ key }}:{{ value }}{% endfor %}}<tool_call|>",
            content=_UNLESS_CALLS,
        ),
        [
            *("So.", "<|tool_call>", "call:weather", '{days:[1,2],zip:<|"|>80', '01<|"|>}<tool_call|>'),
            '<|tool_call>call:weather_map{zip:<|"|>é "}]\n<|"|>}<tool_call|>',
        ],
        ("<|tool_call>",),
        "So.",
    ),
    "gpt-oss": Family(
        harmony.CALLS,
        _HARMONY,
        ["<|channel|>", "commentary to=functions.weather ", "<|constrain|>", "json", "<|message|>", _ONE],
        ("<|channel|>", "<|constrain|>", "<|message|>"),
        count=1,
    ),
}
