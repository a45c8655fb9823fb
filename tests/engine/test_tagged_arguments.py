"""Arguments as a tag for each parameter: what the grammar lets through, and the JSON that it is read as."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from harness.checkpoints import END, VOCAB_SIZE
from saltgate.engine.grammar.matcher import GrammarCompiler
from saltgate.engine.grammar.source import grammars_for
from saltgate.engine.text.chat import Chat, Tool, ToolChoice
from saltgate.engine.text.formats import PARAMETERS, ReplyLayout
from saltgate.engine.text.reader import ReplyReader
from saltgate.gateway.errors import ApiError
from saltgate.gateway.inference.grammars import GrammarTrials
from tests.support.replies import accepts, read, read_however_cut

LAYOUT = ReplyLayout(PARAMETERS)
STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
DEFINITIONS = {
    "side": {"enum": ["left", "7"]},
    "tree": {"type": "object", "additionalProperties": {"$ref": "#/$defs/tree"}},
    "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 9},
}


def call(*pairs):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


def taking(schema, strict=True):
    return Tool(
        "f", None, {"properties": {"v": schema}, "required": ["v"], "$defs": DEFINITIONS}, strict, "p"
    )


def grammars(*tools, mode="auto"):
    return grammars_for(Chat([], tools=tools, tool_choice=ToolChoice(mode)), LAYOUT)


def arguments_in(text, tool):
    [(_, arguments)] = read_however_cut(text, LAYOUT, [tool])
    return json.loads(arguments)


def as_they_are(*texts):
    return {text: text for text in texts}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            STRING,
            as_they_are(
                "12", "null", "", '"a"', "\n\\ é🌊\t\n", "[1]", "a</parameter>\n</param\n</function>"
            ),
            ["a\n</parameter>b"],
        ),
        (INTEGER | {"minimum": 3}, {"12": 12}, ["2", "3.5", "x", '"4"', "None"]),
        ({"type": "number"}, {"-1.5e3": -1500.0, "2": 2}, ["NaN", "01"]),
        ({"type": "boolean"}, {"true": True, "True": True, "False": False}, ["yes"]),
        ({"const": True}, {"true": True}, ["False"]),
        ({"type": "array", "items": STRING}, {'["</parameter>", "1"]': ["</parameter>", "1"]}, ["[1]", "a"]),
        ({"type": ["string", "null"]}, {"None": None, "null": None} | as_they_are("nullable", "1"), []),
        ({"anyOf": [INTEGER, NULL]}, {"None": None, "null": None, "1": 1}, ["a"]),
        ({"type": ["string", "integer"]}, {"1": 1} | as_they_are("1.10", "007", "1 ", "true"), []),
        ({}, {"[1]": [1], "1.5": 1.5, "True": True} | as_they_are("[WIP] a", "[NaN]", '"a"', "{"), []),
        ({"$ref": "#/$defs/side", "description": "A side."}, as_they_are("left", "7"), ["right", '"left"']),
        ({"enum": ["a/b.", "a/b.\nc", None]}, {"None": None} | as_they_are("a/b.", "a/b.\nc"), ["a/bx"]),
        ({"$ref": "#/$defs/tree"}, {'{"a": {"b": {}}}': {"a": {"b": {}}}}, ['{"a": 1}']),
        (STRING | {"minLength": 2, "maxLength": 3}, as_they_are("é\n", "123"), ["é", "1234"]),
        (STRING | {"maxLength": 100_000}, as_they_are("a"), []),
        (STRING | {"pattern": r"^/[^$]\d+$"}, as_they_are("/a12"), ["/a", "x/a1", "/a1x", "/a٣"]),
        (STRING | {"pattern": r"b\$"}, as_they_are("a\nb$c"), ["b"]),
        (STRING | {"format": "date"}, as_they_are("2024-02-29", "2023-12-31"), ["2023-02-29", "2023-04-31"]),
        (STRING | {"format": "date-time"}, as_they_are("2024-01-02T03:04:05.6+01:00"), ["2024-01-02"]),
        (STRING | {"format": "uri"}, as_they_are("https://example.com:8/a%20b?c=d#e", "urn:a:b"), ["a b"]),
        (STRING | {"format": "uri", "minLength": 1, "maxLength": 2083}, as_they_are("http://a/b"), ["a"]),
        (STRING | {"format": "email"}, as_they_are("a.b+c@example.com"), ["a@", "a..b@c"]),
        (STRING | {"format": "password"}, as_they_are("1"), []),
        (STRING | {"format": "ipv4"}, as_they_are("10.0.0.1"), ['"10.0.0.1"', "10"]),
        (STRING | {"pattern": "^a$|^b$"}, as_they_are("b"), ["ab"]),
        ({"anyOf": [{"not": {}}, STRING]}, as_they_are("1", '"a"'), []),
        # Bare text could not be held to these.
        ({"anyOf": [STRING, INTEGER | {"minimum": 5}]}, {'"3"': "3", "7": 7}, ["3"]),
        ({"enum": ["1", 2]}, {'"1"': "1", "2": 2}, ["1"]),
    ],
)
def test_a_value_is_held_to_its_schema_and_typed_by_it(tokenizer, schema, good, bad):
    [grammar] = grammars(tool := taking(schema))
    assert [text for text in [*good, *bad] if accepts(tokenizer, grammar.source, call(("v", text)))] == [
        *good
    ]
    for text, value in good.items():
        assert repr(arguments_in(call(("v", text)), tool)) == repr({"v": value})


def test_keys_are_held_to_the_schema(tokenizer):
    def allowed(schema, *keys):
        [grammar] = grammars(Tool("f", None, schema, True, "p"))
        return [one for one in keys if accepts(tokenizer, grammar.source, call(*((key, "x") for key in one)))]

    listed = {"properties": {"a": STRING, "b": STRING, "n": False}, "required": ["b"]}
    assert allowed(listed, "ab", "b", "a", "", "bb", "bc", "bn") == ["ab", "b"]
    assert allowed(listed | {"additionalProperties": STRING}, "bcd", "ba", "bn", "c") == ["bcd"]
    assert allowed(listed | {"additionalProperties": INTEGER}, "b", "bc") == ["b"]
    assert allowed({"$ref": "#/$defs/it", "$defs": {"it": listed}}, "ab", "a") == ["ab"]
    assert allowed({"required": ["z"]}, "z", "za", "a") == ["z", "za"]


def test_a_string_is_never_read_as_a_type_that_its_key_has_only_in_another_branch(tokenizer):
    branches = [{"properties": {"k": {"const": k}, "v": v}} for k, v in (("s", STRING), ("n", INTEGER))]
    [grammar] = grammars(Tool("f", None, {"oneOf": branches}, True, "p"))
    calls = [call(("k", k), ("v", v)) for k, v in (("s", "x"), ("n", "1"), ("s", "1"), ("n", "x"))]
    assert [accepts(tokenizer, grammar.source, one) for one in calls] == [True, True, False, False]


def test_a_tool_that_is_not_enforced_takes_anything_that_makes_json(tokenizer):
    properties = {"n": INTEGER, "list": {"type": "array"}, "odd": 7, "loop": {"$ref": "#/$defs/loop"}}
    schema = {"properties": properties, "$defs": DEFINITIONS, "oneOf": [{"properties": {"s": STRING}}]}
    [grammar] = grammars(tool := Tool("f", None, schema, False, "p"))
    text = call(("list", "[1]"), ("n", "many"), ('o"', "2"), ("s", "3"), ("odd", "4"), ("loop", "x"))
    assert [accepts(tokenizer, grammar.source, one) for one in (text, call(), call(("list", "[1")))] == [
        1,
        1,
        0,
    ]
    assert arguments_in(text, tool) == {"list": [1], "n": "many", 'o"': 2, "s": "3", "odd": 4, "loop": "x"}
    assert arguments_in(call(), tool) == {}


@pytest.mark.parametrize(
    ("schema", "start", "sent"),
    [
        (STRING, "12", '"12'),
        ({"type": ["string", "null"]}, "Now", '"Now'),
        ({"type": "array"}, "[1, ", "[1, "),
    ],
)
def test_a_value_is_sent_before_it_ends(schema, start, sent):
    text = call(("v", start)).partition("\n</parameter>")[0]
    parts = ReplyReader(LAYOUT, [taking(schema)]).read(text, 1, is_last=False)
    assert "".join(part.text for part in parts) == '{"v": ' + sent


def test_random_replies_are_valid(tokenizer):
    short = STRING | {"maxLength": 2}
    properties = {
        "a": {"anyOf": [short, INTEGER, NULL]},
        "b": {"anyOf": [short, INTEGER | {"minimum": 7, "maximum": 9}]},
        "c": {"anyOf": [short, {"type": "array", "items": {"$ref": "#/$defs/side"}, "maxItems": 2}]},
        "d": STRING | {"pattern": "^[0-9n]+$", "maxLength": 3},
        "e": {"enum": ["true", "1", False, 2.5]},
        "f": STRING | {"format": "uuid"},
    }
    schema = {"properties": properties, "required": ["a"], "$defs": DEFINITIONS | {"loop": {}}}
    tool = Tool("f", None, schema, False, "p")
    chat = Chat([], tools=[tool], tool_choice=ToolChoice("required", parallel=False))
    new_matcher = GrammarCompiler(tokenizer, VOCAB_SIZE, [END]).for_grammar(
        grammars_for(chat, LAYOUT)[0].source
    )
    dice, favoured = random.Random(0), set(b'\n0123456789"[]np')
    for _ in range(20):
        matcher, reply = new_matcher(), bytearray()
        while matcher.banned[END]:
            allowed = np.flatnonzero(~matcher.banned).tolist()
            reply += bytes(dice.choices(allowed, [30 if one in favoured else 1 for one in allowed]))
            matcher.advance(reply[-1])
        [(_, arguments)] = read(reply.decode(), LAYOUT, [tool])
        jsonschema.validate(json.loads(arguments), schema, format_checker=jsonschema.FormatChecker())


async def test_what_cannot_be_enforced_is_refused_or_given_up_as_in_json(tokenizer):
    wide = {"properties": {str(n): {"$ref": "#/$defs/a"} for n in range(200)}}
    refused = [
        (taking({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (taking({"const": 2**60}), r"2\^53"),
        (taking({"$ref": "#/$defs/missing"}), "points at nothing"),
        (taking(STRING | {"pattern": "(a"}), "unclosed group"),
        (Tool("f", None, {"not": {"required": ["a"]}}, True, "p"), "'not' at 'not'"),
        (Tool("f", None, {"required": ["a>\nb"]}, True, "p"), "ends a tag"),
        (
            Tool("f", None, wide | {"$defs": {"a": {"enum": [*range(9000)]}}}, True, "p"),
            "too complex for a model",
        ),
    ]
    sound, trials = Tool("g", None, {"properties": {"v": {"type": "array"}}}, False, "q"), GrammarTrials()
    try:
        for tool, cause in refused:
            with pytest.raises(ApiError, match=f"'p' cannot be enforced: .*{cause}"):
                await trials.choose(grammars(sound, tool, mode="required"))
        broken = replace(refused[-1][0], strict=False)
        grammar = await trials.choose(grammars(sound, broken, mode="required"))
    finally:
        await trials.close()
    assert [one.param for one in grammar.ignored] == ["p"]
    assert accepts(tokenizer, grammar.source, call(("w", "x")))
    assert not accepts(tokenizer, grammar.source, call(("w", "x")).replace("=f", "=g"))
