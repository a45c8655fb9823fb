"""Each family's markers for reasoning, how it is turned off, and how earlier reasoning is shown."""

import pytest

from harness.checkpoints import TEMPLATE, write_tokenizer
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.grammar.source import grammars_for
from saltgate.engine.text.chat import Chat, JsonAnswer, Tool
from saltgate.engine.text.formats import MISTRAL_THINK, THINK, THOUGHT_CHANNEL, ReplyLayout
from saltgate.engine.text.reasoning import ReasoningBudget
from saltgate.engine.text.tokenizer import Tokenizer
from tests.support.families import FAMILIES, SCHEMA, layout_of
from tests.support.replies import accepts, read, read_however_cut

HI = [{"role": "user", "content": "Hi"}]
SEVEN = Chat(HI, answer=JsonAnswer({"const": 7}, ""))
IN_PARTS = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '[THINK]' + p.thinking + '[/THINK]' }}"
    "{% endfor %}{% endif %}{% endfor %}:"
)

TOOLS = [Tool(name, None, SCHEMA, False, "") for name in ("weather", "weather_map")]

each_format = pytest.mark.parametrize(
    "markers", [THINK, MISTRAL_THINK, THOUGHT_CHANNEL], ids=lambda one: one.opening
)


@pytest.fixture
def prompt(tmp_path):
    def render(template, chat):
        tokenizer = Tokenizer(Checkpoint(write_tokenizer(tmp_path, template=template)))
        ids, _, layout, *_ = tokenizer.encode_chat_at(chat, [], 2048)
        return b"".join(map(tokenizer.token_bytes, ids)).decode(), layout

    return render


@each_format
def test_the_markers_that_a_template_mentions_are_read_and_may_come_before_json(prompt, tokenizer, markers):
    _, layout = prompt(f"{{# {markers.closing} #}}{TEMPLATE}", SEVEN)
    reply = f"{markers.opening}\nHm.\n{markers.closing}7"
    assert read_however_cut(reply, layout, [], is_json=True) == [("reasoning", "Hm."), ("text", "7")]
    source = grammars_for(SEVEN, layout)[0].source
    assert [accepts(tokenizer, source, one) for one in (reply, "7", reply + "7")] == [True, True, False]


@each_format
def test_a_budget_forces_the_formats_own_marker(markers):
    budget, closing = (
        ReasoningBudget(2, "possible", markers, [*markers.closing.encode()], lambda one: bytes([one])),
        markers.closing,
    )
    reply = [*markers.opening.encode()]
    for token in reply:
        budget.advance(token)
    for _ in range(len(closing) + 3):
        reply.append(budget.forced_after(reply, []) or ord("a"))
        budget.advance(reply[-1])
    assert bytes(reply).decode() == f"{markers.opening}aa{closing}a"


@pytest.mark.parametrize(
    ("ending", "on", "off"),
    [
        ("{{ '<think>' if thinking else '</think>' }}", ":<think>", ":</think>"),
        ("<think>{{ '\n' }}", ":<think>\n", ":<think>\n</think>"),
        ("{# </think> #}", ":", ":<think></think>"),
    ],
    ids=["another switch", "always opened", "opened by the model"],
)
def test_reasoning_is_turned_off_by_a_switch_or_else_by_ending_it(prompt, ending, on, off):
    (with_it, thinks), (without, layout) = (
        prompt(TEMPLATE + ending, Chat(HI, thinking=one)) for one in (True, False)
    )
    assert (with_it.endswith(on), without.endswith(off)) == (True, True)
    assert (thinks.may_think, layout) == (True, ReplyLayout(has_thought=True))


def test_a_line_break_after_reasoning_that_the_prompt_ended_is_not_text(tokenizer):
    layout = ReplyLayout(has_thought=True)
    assert read_however_cut("\n7", layout, []) == [("text", "7")]
    assert accepts(tokenizer, grammars_for(SEVEN, layout)[0].source, "\n7")


def test_earlier_reasoning_is_a_part_of_the_content_where_the_template_looks_there(prompt):
    earlier = {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}
    assert prompt(IN_PARTS, Chat([*HI, earlier, *HI]))[0] == "Hi[THINK]Hm.[/THINK]So.Hi:"


@pytest.mark.parametrize("name", ["gemma-4", "kimi", "ministral"])
def test_calls_may_end_reasoning_that_was_not_closed(tokenizer, name):
    family = FAMILIES[name]
    layout = layout_of(family.format, may_think=True)
    markers, calls = layout.reasoning, family.reply.removeprefix(family.text)
    reply = f"{markers.opening}Hm.{calls}"
    assert read_however_cut(reply, layout, TOOLS) == [("reasoning", "Hm."), *read([calls], layout, TOOLS)]
    source = grammars_for(Chat(HI, tools=TOOLS), layout)[0].source
    wrong = reply.replace("weather", "other") + markers.closing
    assert [accepts(tokenizer, source, one) for one in (reply, wrong)] == [True, False]

    room, closing = len("Hm." + family.format.trigger), [*markers.closing.encode()]
    budget = ReasoningBudget(
        room, "possible", markers, closing, lambda one: bytes([one]), family.format.triggers_in_reasoning
    )
    for token in reply.encode():
        assert budget.forced_after([], []) is None
        budget.advance(token)


def test_a_call_that_qwen_only_plans_is_reasoning():
    family = FAMILIES["qwen3"]
    blocks = read([f"{family.reply}</think>No."], layout_of(family.format, is_thinking=True), TOOLS)
    assert blocks == [("reasoning", family.reply), ("text", "No.")]


@pytest.mark.parametrize(
    ("reply", "blocks"),
    [
        ("Hi<channel|>", [("text", "Hi")]),
        ("Hi<|channel>thought\n<channel|><channel|>", [("text", "Hi")]),
        ("<|channel>thought\nHm.<channel|>Hi", [("reasoning", "Hm."), ("text", "Hi")]),
    ],
)
def test_markers_that_gemma_repeats_stay_out_of_the_text(reply, blocks):
    layout = ReplyLayout(reasoning=THOUGHT_CHANNEL, has_thought=True)
    assert read_however_cut(reply, layout, []) == blocks
