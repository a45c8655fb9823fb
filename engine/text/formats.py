"""Each family's format for tool calls and for reasoning, and the layout of one reply."""

from collections.abc import Container
from dataclasses import KW_ONLY, dataclass, replace

from saltgate.engine.text import harmony
from saltgate.engine.text.layout import CallFormat, ReasoningFormat
from saltgate.engine.text.notations import QuoteNotation, TagNotation

TAGGED = CallFormat(  # Hermes, Qwen2.5, Qwen3, SmolLM
    "<tool_call>", ('\n{"name": "',), ('", "arguments": ',), ("}\n</tool_call>",), "\n<tool_call>"
)
PARAMETERS = CallFormat(  # Qwen3.5, Qwen3-Coder
    "<tool_call>",
    ("\n<function=",),
    (">",),
    ("\n</tool_call>",),
    "\n<tool_call>",
    notation=TagNotation("\n<parameter=", ">\n", "\n</parameter>", "\n</function>"),
)
LISTED = CallFormat(  # Mistral 7B and Nemo
    "[TOOL_CALLS]",
    ('{"name": "',),
    ('", "arguments": ',),
    ("}", ', "id": "{id}"}'),
    ", ",
    openings=("[", " ["),
    closing="]",
)
NAMED = CallFormat(  # Mistral Small 3.2, Ministral 3
    "[TOOL_CALLS]", ("",), ("[ARGS]", "[CALL_ID]{id}[ARGS]"), ("",), "[TOOL_CALLS]", ends_reasoning=True
)
BARE = CallFormat(  # Llama 3
    "<|python_tag|>",
    ('{"name": "', '{"type": "function", "name": "'),
    ('", "parameters": ',),
    ("}",),
    None,
    needs_trigger=False,
    around_text=("", "<|python_tag|>"),
)
# Its template asks for the first trigger, and Granite 3.1 writes the other.
GRANITE = replace(LISTED, trigger="<|tool_call|>", other_triggers=("<tool_call>",), tails=("}",))


def _deepseek(name: str) -> str:
    """One of DeepSeek's markers, whose bars and underscores are not those of ASCII."""
    return f"<|tool_{name}|>".replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace(
        "_", "\N{LOWER ONE EIGHTH BLOCK}"
    )


DEEPSEEK_V3 = CallFormat(  # and R1
    _deepseek("calls_begin"),
    (_deepseek("call_begin") + "function" + _deepseek("sep"),),
    ("\n```json\n",),
    ("\n```" + _deepseek("call_end"),),
    "\n",
    closing=_deepseek("calls_end"),
)
DEEPSEEK_V3_1 = replace(
    DEEPSEEK_V3,
    before_name=(_deepseek("call_begin"),),
    after_name=(_deepseek("sep"),),
    tails=(_deepseek("call_end"),),
    separator="",
)
KIMI = CallFormat(
    "<|tool_calls_section_begin|>",
    ("<|tool_call_begin|>functions.",),
    (":{index}<|tool_call_argument_begin|>",),
    ("<|tool_call_end|>",),
    "",
    closing="<|tool_calls_section_end|>",
    call_id="functions.{name}:{index}",
    ends_reasoning=True,
)
GLM_4_5 = CallFormat(  # and 4.6
    "<tool_call>",
    ("",),
    ("",),
    ("",),
    "\n<tool_call>",
    notation=TagNotation("\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "\n</tool_call>"),
)
GLM_4_7 = replace(
    GLM_4_5,
    separator="<tool_call>",
    notation=TagNotation("<arg_key>", "</arg_key><arg_value>", "</arg_value>", "</tool_call>"),
)
GEMMA_4 = CallFormat(
    "<|tool_call>",
    ("call:",),
    ("",),
    ("<tool_call|>",),
    "<|tool_call>",
    notation=QuoteNotation('<|"|>'),
    ends_reasoning=True,
)
CALL_FORMATS = (
    *(TAGGED, PARAMETERS, LISTED, NAMED, BARE, GRANITE, DEEPSEEK_V3, DEEPSEEK_V3_1, KIMI),
    *(GLM_4_5, GLM_4_7, GEMMA_4, harmony.CALLS),
)

THINK = ReasoningFormat("<think>", "</think>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
THOUGHT_CHANNEL = ReasoningFormat("<|channel>thought", "<channel|>", recurs=True)  # Gemma 4
REASONING_FORMATS = (harmony.REASONING, THOUGHT_CHANNEL, MISTRAL_THINK, THINK)


def reasoning_format_of(template: str, vocabulary: Container[str]) -> ReasoningFormat | None:
    """The format that a chat template mentions. Some leave `<think>` to the model."""
    mentioned = (one for one in REASONING_FORMATS if one.is_in(template))
    return next(mentioned, THINK if THINK.opening in vocabulary else None)


@dataclass(frozen=True)
class ReplyLayout:
    """A reply's form. If it `may_think` it can open its reasoning, and if it `is_thinking` the prompt did.

    If it `has_thought`, the prompt ends in the very marker that closes reasoning. If it `is_answering`, the
    prompt has the marker that comes before text.
    """

    calls: CallFormat = TAGGED
    reasoning: ReasoningFormat = THINK
    _: KW_ONLY
    may_think: bool = False
    is_thinking: bool = False
    has_thought: bool = False
    is_answering: bool = False

    @property
    def has_channels(self) -> bool:
        """Whether the reply is a series of Harmony's messages."""
        return self.reasoning == harmony.REASONING
