"""Replies that are held to a regular expression, a choice or a grammar of the caller's."""

import pytest

from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.grammar.source import grammar_for_constraint, grammars_for
from saltgate.engine.sampling_params import OutputConstraint
from saltgate.engine.text.chat import Chat, JsonAnswer, Tool
from saltgate.engine.text.formats import TAGGED, ReplyLayout
from saltgate.gateway.errors import ApiError
from saltgate.gateway.inference.grammars import GrammarTrials
from saltgate.gateway.prompts import Conversation, ConversationMessage, TextPart
from tests.support.prompts import tokenize
from tests.support.replies import accepts

TOOLS = [Tool("f", None, {}, False, "tools")]
CALL = TAGGED.write("f", "{}")
GBNF = r"""
# A sum.
root ::= term ("+" term)*
term ::= [0-9]+ | "(" root ")" | "\u00e9" | [\u0041-\u0043]
"""
LARK = """%llguidance {}
?start: "SELECT" NAME ("," NAME)* // <not a token> }
NAME: /[a-z<@]+/
%ignore " "
"""
CASES = [
    ("json", {"type": "array", "maxItems": 1}, ["[1]"], ["[1, 2]"]),
    ("regex", r"\d{2}/[a-c]+|no", ["12/abc", "no"], ["12/", "no!", "a12/a", ""]),
    ("regex", r"^a*$", ["", "aa"], ["b"]),
    ("choice", ["yes", 'a "b"\n/', "é🌊", "yes!"], ["yes", 'a "b"\n/', "é🌊", "yes!"], ["ye", "yesyes"]),
    ("choice", ["", "a"], ["", "a"], ["aa"]),
    ("grammar", GBNF, ["1+(23+é)", "B"], ["1+", "D"]),
    ("grammar", LARK, ["SELECT a, <b"], ["SELECT", "select a"]),
    ("grammar", 'start: reply ANY{2} %json {"const": "}"}\nreply: "a"\nANY: "b"', ['abb"}"'], ["a"]),
]


def constraint(kind, value):
    return OutputConstraint(kind, value, "it")


def accepted(tokenizer, grammar, texts):
    return [text for text in texts if accepts(tokenizer, grammar.source, text)]


def asking(*texts, **options):
    roles = "user", "assistant"
    messages = [ConversationMessage(roles[n], parts=[TextPart(text)]) for n, text in enumerate(texts)]
    return Conversation(messages, **options)


@pytest.mark.parametrize(("kind", "value", "good", "bad"), CASES)
def test_a_reply_is_held_to_its_constraint_after_reasoning_unless_it_calls(tokenizer, kind, value, good, bad):
    given = constraint(kind, value)
    [raw] = tokenize("Hi", tokenizer, 99, given).grammars
    assert accepted(tokenizer, raw, [*good, *bad, CALL]) == good
    [grammar] = grammars_for(Chat([], tools=TOOLS), ReplyLayout(may_think=True), given)
    for thought in ("", "<think>Hm.</think>\n\n"):
        texts = [thought + text for text in (*good, CALL, *bad, good[-1] + CALL)]
        assert accepted(tokenizer, grammar, texts) == texts[: len(good) + 1]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("regex", "(?s:.*)"),
        ("grammar", "start: /(?s:.)/*"),
        ("grammar", 'start: /[^ ]/*\n%ignore " "'),
        ("grammar", 'start: ~"a"'),
    ],
)
def test_a_constraint_cannot_pass_for_a_call_or_a_thought_or_reach_control_tokens(tokenizer, kind, value):
    [grammar] = grammars_for(Chat([], tools=TOOLS), ReplyLayout(may_think=True), constraint(kind, value))
    forged = TAGGED.write("missing", "{}")
    texts = ["Hi", forged, f" {forged}", f"<think></think>{forged}", "<think>a"]
    assert accepted(tokenizer, grammar, texts) == ["Hi"]


def test_what_a_grammar_ignores_is_not_ignored_in_a_call(tokenizer):
    [grammar] = grammars_for(Chat([], tools=TOOLS), ReplyLayout(), constraint("grammar", LARK))
    texts = [CALL, CALL.replace(">", "> ", 1), CALL.replace("{}", "{} ")]
    assert accepted(tokenizer, grammar, texts) == [CALL]


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("regex", "(a", "group"),
        ("regex", "a/\nstart: <[1]>(", "group"),
        ("regex", r"(?-u)\xff.*", "kind of group"),
        ("grammar", 'start: "a"\n}\nb: %lark { start: "b"', "line 2: this '}' closes nothing"),
        ("grammar", "start: <|end|>", "special tokens"),
        ("grammar", "start: <[1-9]>", "special tokens"),
        ("grammar", "start: @other", "other grammars"),
        ("grammar", '%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "directives"),
        ("grammar", 'start[stop="b"]: /a*/', "options"),
        ("grammar", 'start: "a', "not closed"),
        ("grammar", "start: calls", "calls"),
        ("grammar", "", "start"),
        ("grammar", 'start: a\na: "b" |)', "line 2"),
        ("regex", r"(a)\1", "back-reference"),
        ("grammar", "root ::= missing", "not valid GBNF"),
        ("grammar", "root ::= " + "(" * 9000, "too deeply"),
        ("grammar", 'root ::= "a"\n' * 501, "500 rules"),
    ],
    ids=lambda value: value[:20],
)
async def test_a_mistake_names_its_field(kind, value, cause):
    trials = GrammarTrials()
    with pytest.raises(
        (ApiError, InvalidRequestError), match=f"'it' cannot be enforced: .*{cause}"
    ) as raised:
        await trials.choose([grammar_for_constraint(constraint(kind, value))])
    await trials.close()
    assert raised.value.param == "it"


def test_a_constraint_is_not_in_the_prompt_and_goes_with_no_other_format(tokenizer):
    choice, schema = constraint("choice", ["a"]), constraint("json", {})
    assert (
        tokenize(asking("Hi"), tokenizer, 99, schema).prompt == tokenize(asking("Hi"), tokenizer, 99).prompt
    )
    begun = asking("Hi", "It is ", continues=True)
    assert accepted(tokenizer, tokenize(begun, tokenizer, 99, choice).grammars[0], ["a", "b"]) == ["a"]
    for prompt, given in ((begun, schema), (asking("Hi", answer=JsonAnswer(None, "format")), choice)):
        with pytest.raises(ApiError, match="'it'") as raised:
            tokenize(prompt, tokenizer, 99, given)
        assert (raised.value.status, raised.value.param) == (400, "it")
