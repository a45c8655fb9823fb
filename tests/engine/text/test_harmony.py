"""gpt-oss's format: its prompts, its channels as they are read, and what its grammars let through."""

from dataclasses import replace
from datetime import datetime
from itertools import count

import pytest

from harness.checkpoints import write_reciter, write_tokenizer
from saltgate.engine import LLM, SamplingParams
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.grammar.source import grammars_for
from saltgate.engine.text import harmony
from saltgate.engine.text.chat import Chat, Effort, JsonAnswer, Tool, ToolChoice
from saltgate.engine.text.positions import MessagePosition
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.prompts import Conversation, ConversationMessage, TextPart
from tests.support.families import FAMILIES, layout_of
from tests.support.prompts import tokenize
from tests.support.replies import accepts, read_however_cut

TEMPLATE = FAMILIES["gpt-oss"].template
LAYOUT = layout_of(harmony.CALLS, may_think=True)
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [Tool("f", None, {"type": "object", "properties": {"n": {"enum": [1, 2], "default": 1}}}, True, "")]

NEXT, FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"
ANALYSIS = "<|channel|>analysis<|message|>"
THOUGHT, PREAMBLE = f"{ANALYSIS}Hm.{NEXT}", f"<|channel|>commentary<|message|>So.{NEXT}"
CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}'
CALL_AS_IN_PROMPTS = ' to=functions.f<|channel|>commentary json<|message|>{"n": 1}'


@pytest.fixture
def gpt_oss(tmp_path):
    return Tokenizer(Checkpoint(write_tokenizer(tmp_path, template=TEMPLATE)))


def rendered(tokenizer, chat):
    encoded = tokenizer.encode_chat_at(chat, [], 2048)
    return b"".join(map(tokenizer.token_bytes, encoded.token_ids)).decode(), encoded


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        (f"{THOUGHT}{FINAL}Hi <|x|>", [("reasoning", "Hm."), ("text", "Hi <|x|>")]),
        (THOUGHT + PREAMBLE + CALL, [("reasoning", "Hm."), ("text", "So."), ("f", '{"n": 1}')]),
        (CALL_AS_IN_PROMPTS, [("f", '{"n": 1}')]),
        (f"{THOUGHT * 2}{PREAMBLE}{FINAL}Hi", [("reasoning", "Hm.\n\nHm."), ("text", "So.\n\nHi")]),
        ("<|channel|>commentary to=python code<|message|>1 + 1", [("reasoning", "1 + 1")]),
        ("<|channel|>commentary to=assistant<|channel|>final<|message|>Hi", [("text", "Hi")]),
        ("No header.", [("text", "No header.")]),
        (THOUGHT + FINAL[:-1], [("reasoning", "Hm.")]),
    ],
)
def test_each_channel_is_read_as_its_kind(text, blocks):
    assert read_however_cut(text, LAYOUT, TOOLS) == blocks


def test_a_json_answer_may_quote_the_end_of_a_message():
    assert read_however_cut(f'{FINAL}["<|end|>"]', LAYOUT, TOOLS, is_json=True) == [("text", '["<|end|>"]')]


@pytest.mark.parametrize(
    ("chat", "good", "bad"),
    [
        (
            Chat([], tools=TOOLS),
            [
                *(f"{FINAL}Hi", THOUGHT + PREAMBLE + CALL, THOUGHT + CALL_AS_IN_PROMPTS, PREAMBLE + FINAL),
                *(THOUGHT + PREAMBLE.removesuffix(NEXT), "<|channel|>final <|constrain|>json<|message|>{}"),
            ],
            ["Hi", THOUGHT, CALL.replace("1", "3"), CALL.replace(".f", ".g"), CALL + NEXT + CALL],
        ),
        (
            Chat([], tools=TOOLS, tool_choice=ToolChoice("required")),
            [THOUGHT + CALL],
            [FINAL, PREAMBLE + CALL],
        ),
        (Chat([], tools=TOOLS, tool_choice=ToolChoice("none")), [FINAL], [CALL, FINAL + NEXT + CALL]),
        (
            Chat([], tools=TOOLS, answer=JsonAnswer({"const": 7}, "")),
            [f"{THOUGHT}{FINAL}7", "<|channel|>final <|constrain|>json<|message|>7", CALL],
            [f"{FINAL}8", f"{PREAMBLE}{FINAL}7"],
        ),
        (Chat([], budget_param="thinking_token_budget"), [THOUGHT + FINAL], [THOUGHT * 2 + FINAL]),
    ],
    ids=["auto", "required", "none", "json", "budget"],
)
def test_the_grammar_orders_the_messages(tokenizer, chat, good, bad):
    source = grammars_for(chat, LAYOUT)[0].source
    assert [text for text in good + bad if accepts(tokenizer, source, text)] == good


def test_reasoning_is_off_once_the_prompt_has_gone_past_it(tokenizer, gpt_oss):
    off = Chat(HI, thinking=False, effort=Effort("none", "effort"))
    text, plain = rendered(gpt_oss, off)
    assert (text.endswith(f":{FINAL}"), " low" in text, plain.ignored) == (True, True, [])
    assert read_however_cut("Hi", plain.layout, []) == [("text", "Hi")]

    text, with_tools = rendered(gpt_oss, off := replace(off, tools=TOOLS))
    source = grammars_for(off, with_tools.layout)[0].source
    assert text.endswith(f":{ANALYSIS}{NEXT}")
    assert [accepts(tokenizer, source, one) for one in (CALL, FINAL, THOUGHT + FINAL)] == [True, True, False]


def test_a_reply_that_was_begun_goes_on_in_the_final_channel(tokenizer, gpt_oss):
    chat = Chat([*HI, {"role": "assistant", "content": "So"}], tools=TOOLS, continues=True)
    text, encoded = rendered(gpt_oss, chat)
    assert text.endswith(f":{FINAL}So")
    assert accepts(tokenizer, grammars_for(chat, encoded.layout)[0].source, f" then{NEXT}{CALL}")
    assert read_however_cut(f" then{NEXT}{CALL}", encoded.layout, TOOLS) == [
        ("text", " then"),
        ("f", '{"n": 1}'),
    ]


def test_only_an_effort_that_the_model_knows_is_shown(gpt_oss):
    (high, known), (other, unknown) = (
        rendered(gpt_oss, Chat(HI, thinking=True, effort=Effort(level, "effort")))
        for level in ("high", "max")
    )
    assert (" high" in high, "max" in other) == (True, False)
    assert (known.ignored, [one.param for one in unknown.ignored]) == ([], ["effort"])


def test_earlier_reasoning_and_a_preamble_are_shown_as_the_model_wrote_them(gpt_oss):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": {"n": 1}}}
    turn = {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": [call]}
    assert THOUGHT + PREAMBLE + CALL_AS_IN_PROMPTS in rendered(gpt_oss, Chat([*HI, turn], tools=TOOLS))[0]


def test_midnight_between_two_renderings_does_not_move_a_cache_marker(gpt_oss, monkeypatch):
    days = (datetime(2026, 1, day).astimezone() for day in count(1))
    for module in ("template", "tokenizer"):
        monkeypatch.setattr(f"saltgate.engine.text.{module}.local_time", days.__next__)
    encoded = gpt_oss.encode_chat_at(Chat(HI), [MessagePosition(0, 2)], 2048)
    assert bytes(encoded.token_ids[: encoded.offsets[0]].tolist()).endswith(b"Hi")


def test_control_tokens_reach_the_reader_and_a_budget_ends_the_analysis(tmp_path):
    control = ("<|channel|>", "<|message|>", "<|end|>", "<|start|>")
    script = ["<|channel|>", "analysis", "<|message|>", "One.", "Two.", *control[2:], f"assistant{FINAL}Hi"]
    folder = write_reciter(tmp_path, script, template=TEMPLATE, control=control, end="<|return|>")
    llm, tokenizer = LLM(folder), Tokenizer(Checkpoint(folder))

    def blocks(text):
        asked = Conversation([ConversationMessage("user", parts=[TextPart("Hi")])])
        return [
            (one.kind, one.text)
            for one in tokenize(asked, tokenizer, 99).new_reader().read(text, 1, is_last=True)
        ]

    assert blocks(llm.chat(HI, SamplingParams(temperature=0)).text) == [
        ("reasoning", "One.Two."),
        ("text", "Hi"),
    ]
    cut = llm.chat(HI, SamplingParams(temperature=0, reasoning_budget=1, max_tokens=15))
    assert cut.text.startswith(f"{ANALYSIS}One.{NEXT}")
    spoken = tokenizer.encode_chat([{"role": "user", "content": NEXT + FINAL}], 999)
    assert spoken.count(tokenizer.encode("<|end|>", 9)[0]) == 1
