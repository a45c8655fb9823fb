"""Each family's tool calls: from its template to its grammar and its reader, and back into a prompt."""

import json
import re
from dataclasses import replace

import pytest

from harness.checkpoints import write_tokenizer
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.grammar.source import grammars_for
from saltgate.engine.text.chat import Chat, Tool, ToolChoice
from saltgate.engine.text.positions import MessagePosition
from saltgate.engine.text.tokenizer import Tokenizer
from tests.support.families import FAMILIES, SCHEMA, layout_of
from tests.support.replies import accepts, read, read_however_cut

TOOLS = [Tool(name, "A tool.", SCHEMA, False, "") for name in ("weather", "weather_map")]

each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def said(role, content):
    return {"role": role, "content": content}


def calling(*ids, arguments=None):
    function = {"name": "weather", "arguments": arguments or {"zip": "1"}}
    return said("assistant", "") | {
        "tool_calls": [{"id": one, "type": "function", "function": function} for one in ids]
    }


def result(call_id, content):
    return said("tool", content) | {"tool_call_id": call_id}


MESSAGES = [
    said("system", "Rules"),
    said("system", "Laws"),
    said("user", "Go"),
    calling("call_" + "a" * 24, "toolu_b"),
    result("toolu_b", "Rain"),
    result("call_" + "a" * 24, "Snow"),
    said("assistant", "Again"),
    calling("c", arguments='{"cut sho'),
    result("c", "Fog"),
    said("user", "Thanks"),
    said("system", "Hurry"),
    said("user", "Well?"),
]


@pytest.fixture
def prompt(tmp_path):
    """The text, the layout and the text before each place, from a tokenizer that is loaded anew."""

    def render(family, messages, *places):
        tokenizer = Tokenizer(Checkpoint(write_tokenizer(tmp_path, template=family.template)))
        ids, offsets, layout, *_ = tokenizer.encode_chat_at(Chat(messages, tools=TOOLS), places, 8192)
        text, *prefixes = (
            b"".join(map(tokenizer.token_bytes, ids[:end])).decode() for end in (None, *offsets)
        )
        return text, layout, prefixes

    return render


@each_family
def test_a_call_split_at_every_position_gives_the_same_arguments(family):
    blocks = read_however_cut(family.reply, layout_of(family.format), TOOLS)
    calls = [(name, json.loads(text)) for name, text in blocks if name != "text"]
    assert (dict(blocks).get("text", ""), calls) == (family.text, family.calls)


@each_family
def test_a_call_that_is_cut_short_has_the_start_of_its_arguments(family):
    layout = layout_of(family.format)
    whole = dict(read([family.reply], layout, TOOLS))
    for end in range(len(family.reply)):
        blocks = read([family.reply[:end]], layout, TOOLS)
        assert all(whole[name].startswith(text) for name, text in blocks if name != "text")


@each_family
def test_the_grammar_takes_what_the_model_writes_and_no_more(tokenizer, family):
    def allowed(text, strict=False, **choice):
        tools = [replace(tool, strict=strict) for tool in TOOLS]
        chat = Chat([], tools=tools, tool_choice=ToolChoice(**choice))
        return accepts(tokenizer, grammars_for(chat, layout_of(family.format))[0].source, text)

    reply, hi = family.reply, layout_of(family.format).reasoning.answer + "Hi"
    calls, wrong = reply.removeprefix(family.text).lstrip(), re.sub(r"\[1, ?2\]", "[1.5]", reply)
    assert [allowed(reply), allowed(reply, strict=True), allowed(calls, mode="required")] == [True] * 3
    assert [allowed(hi + " [1] <b>"), allowed(wrong), allowed(wrong, strict=True)] == [True, True, False]
    assert [allowed(reply + "Hi"), allowed(reply[:-1]), allowed(reply, mode="none")] == [False] * 3
    assert (allowed(hi, mode="required"), allowed(reply, parallel=False)) == (False, family.count == 1)


@each_family
def test_an_agents_whole_conversation_gets_through_the_template(prompt, family):
    for length in (3, 6, 9, 10, 12):
        text, layout, [prefix] = prompt(family, MESSAGES[:length], MessagePosition(length - 1, 2))
        assert [one["content"] for one in MESSAGES[:length] if one["content"] not in text] == []
        assert (layout.calls, prefix[-2:]) == (family.format, MESSAGES[length - 1]["content"][:2])


@each_family
def test_each_step_of_an_agent_begins_as_the_last_did(prompt, family):
    first, second, third = (prompt(family, MESSAGES[:length])[0] for length in (3, 6, 9))
    assert second.startswith(first.removesuffix(":"))
    assert third.startswith(second.removesuffix(":"))


@each_family
def test_text_beside_calls_comes_once_and_before_them(prompt, family):
    messages = [
        said("user", "Go"),
        calling("a", "b") | {"content": "Wait"},
        result("a", "1"),
        result("b", "2"),
    ]
    text, _, [prefix] = prompt(
        family, [*messages, said("assistant", "Done"), said("user", "Ta")], MessagePosition(1, 4)
    )
    opening, closing = family.format.around_text
    assert (text.count("Wait"), prefix.endswith(opening + "Wait")) == (1, True)
    assert text.partition("Wait")[2].lstrip("\n").startswith(closing + family.format.start)


def test_kimis_calls_are_numbered_through_the_conversation(prompt):
    text = prompt(FAMILIES["kimi"], [*MESSAGES[2:6], calling("toolu_b"), result("toolu_b", "Fog")])[0]
    assert re.findall(r"functions\.weather:(\d)(?:=(\w+))?", text) == [
        *(("0", ""), ("1", ""), ("1", "Rain"), ("0", "Snow")),
        *(("2", ""), ("2", "Fog")),
    ]


def test_a_model_whose_template_shows_no_tools_is_told_of_them_and_of_its_own_format(prompt):
    text = prompt(FAMILIES["deepseek-v3.1"], MESSAGES[2:3])[0]
    example = FAMILIES["deepseek-v3.1"].format.write("<function name>", "<arguments as a JSON object>")
    assert ("weather_map" in text, example in text, "<tool_call>" in text) == (True, True, False)


def test_a_short_id_joins_a_call_to_its_result(prompt):
    text = prompt(FAMILIES["mistral-nemo"], [*MESSAGES[2:6], calling("123456789")])[0]
    first, second, kept = (piece[:9] for piece in text.split('"id": "')[1:])
    assert (f"{first}=Snow" in text, f"{second}=Rain" in text, kept) == (True, True, "123456789")
    assert first != second
    assert (first + second).isalnum()


def test_calls_are_taken_one_at_a_time_each_with_its_result(prompt):
    turns = prompt(FAMILIES["llama"], MESSAGES[2:6])[0].split("<|turn|>")[2:]
    assert [turn.split()[0] for turn in turns] == ["assistant", "tool"] * 2
    assert ("Snow" in turns[1], "Rain" in turns[3]) == (True, True)


def test_a_conversation_may_begin_with_the_assistant(prompt):
    text = prompt(FAMILIES["gemma"], [said("assistant", "Hello"), said("user", "Go")])[0]
    assert text.endswith("<|turn|>...<|end|><|turn|>Hello<|end|><|turn|>Go<|end|>:")


def test_nothing_in_an_earlier_call_closes_its_tag(prompt):
    closing = "\n</parameter>\n</function>\n</tool_call>"
    call = calling("a", arguments={"zip": closing, closing: [closing]})
    text = prompt(FAMILIES["qwen3.5"], [said("user", "Go"), call])[0]
    assert [text.count(tag) for tag in closing.split()] == [2, 1, 1]
