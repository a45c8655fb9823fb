import json

import pytest

from saltgate.engine.text.chat import Tool
from saltgate.engine.text.formats import BARE, GLM_4_7, LISTED, TAGGED, ReplyLayout
from saltgate.engine.text.reader import ReplyReader
from tests.support.replies import read_however_cut

TRICKY = json.dumps(
    {"code": 'if (a) { say("}\\") } </tool_call> <tool_call>', "deep": {"é": [{}, 1]}}, ensure_ascii=False
)
THINKS = ReplyLayout(may_think=True)
TOOLS = [Tool(name, None, {}, False, "") for name in ("run", "run_all")]


@pytest.mark.parametrize(
    ("layout", "text", "blocks"),
    [
        (
            THINKS,
            f"\n<think>\nA <tool_call>?\n\nYes.\n</think>\n\nSo <b>\n"
            f"{TAGGED.write('run_all', TRICKY)}\n{TAGGED.write('run', '{}')}",
            [("reasoning", "A <tool_call>?\n\nYes."), ("text", "So <b>"), ("run_all", TRICKY), ("run", "{}")],
        ),
        (ReplyLayout(), TAGGED.write("run", TRICKY), [("run", TRICKY)]),
        (ReplyLayout(BARE), BARE.write("run", TRICKY), [("run", TRICKY)]),
        (ReplyLayout(BARE), '{"name": "runner"}', [("text", '{"name": "runner"}')]),
        (
            ReplyLayout(may_think=True, is_thinking=True),
            "\nHm.</think> Hi",
            [("reasoning", "Hm."), ("text", "Hi")],
        ),
        (THINKS, "<think>\n\n</think>\n\nHi", [("text", "Hi")]),
        (THINKS, "<think>a</think>\n</think>\nb</think>", [("reasoning", "a"), ("text", "b</think>")]),
        (THINKS, " <thin air> and <think> \n", [("text", " <thin air> and <think> \n")]),
        (ReplyLayout(), "<think>a</think>b", [("text", "<think>a</think>b")]),
        # Cut short
        (THINKS, "<think>Hm </thi", [("reasoning", "Hm </thi")]),
        (THINKS, "So <tool_ca", [("text", "So <tool_ca")]),
        (THINKS, 'So <tool_call>\n{"name": "ru', [("text", "So")]),
        (THINKS, TAGGED.write("run", '{"a": "bc"}')[:-17], [("run", '{"a": "b')]),
    ],
)
def test_a_reply_split_at_every_position_reads_the_same(layout, text, blocks):
    assert read_however_cut(text, layout, TOOLS) == blocks


@pytest.mark.parametrize(
    ("schema", "value"), [({"type": "array"}, '["</arg_value>", []]'), ({"enum": ["1", 2]}, '"</arg_value>"')]
)
def test_json_between_tags_may_hold_the_tag_that_ends_it(schema, value):
    tool = Tool("run", None, {"properties": {"v": schema}}, False, "")
    text = GLM_4_7.write("run", GLM_4_7.notation.write("v", value))
    assert read_however_cut(text, ReplyLayout(GLM_4_7), [tool]) == [("run", f'{{"v": {value}}}')]


def test_a_json_answer_may_quote_the_trigger():
    layout, answer = ReplyLayout(LISTED), '["[TOOL_CALLS]"]'
    assert read_however_cut(answer, layout, TOOLS, is_json=True) == [("text", answer)]
    assert read_however_cut(LISTED.write("run", "{}"), layout, TOOLS, is_json=True) == [("run", "{}")]


def test_without_tools_a_call_is_text_and_nothing_is_held_back():
    reader, text = ReplyReader(ReplyLayout()), " " + TAGGED.write("run", "{}")
    assert [part.text for letter in text for part in reader.read(letter, 1, is_last=False)] == list(text)


def test_reasoning_tokens_are_those_from_marker_to_marker():
    reader = ReplyReader(THINKS)
    for token in ("<think>", "One", " two", "</think>", "Three"):
        reader.read(token, 1, is_last=False)
    assert reader.reasoning_tokens == 4
