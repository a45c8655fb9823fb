"""Each keyword is enforced, or named with its path while the rest of the schema still is."""

import json
import time

import pytest

from saltgate.engine.grammar.source import MOST_IGNORED, grammars_for
from saltgate.engine.text.chat import Chat, Tool, ToolChoice
from saltgate.engine.text.formats import TAGGED, ReplyLayout
from saltgate.gateway.errors import ApiError
from tests.support.walks import PLACES, Enforced, parser_for, takes

pytestmark = pytest.mark.asyncio(loop_scope="module")

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
OBJECT = {"type": "object"}
A_IS_ONE = {"properties": {"a": {"const": 1}}}
REPEATS = r"^(.)\1$"


def around(schema):
    return OBJECT | {"properties": {"v": schema, "n": INTEGER}, "required": ["v", "n"]}


def tagged(tag):
    return OBJECT | {"properties": {"k": {"const": tag}}}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("schema", "path", "cause", "good", "bad"),
    [
        (STRING | {"pattern": REPEATS, "maxLength": 2}, "pattern", "back-reference", "ab", "abc"),
        (STRING | {"pattern": "(?=a[ab]{40}$)", "minLength": 1}, "pattern", "too complex", "x", ""),
        (
            {"anyOf": [STRING | {"pattern": r"\p{Foo}", "maxLength": 1}, NULL]},
            "anyOf[0].pattern",
            "Unicode",
            "x",
            "xy",
        ),
        (
            {"type": "array", "items": NULL, "uniqueItems": True},
            "uniqueItems",
            "not supported",
            [None] * 2,
            [1],
        ),
        (
            OBJECT | {"propertyNames": {"pattern": REPEATS}, "additionalProperties": NULL},
            "propertyNames",
            "back-reference",
            {"ab": None},
            {"aa": 1},
        ),
        (
            OBJECT | {"patternProperties": {REPEATS: NULL}, "additionalProperties": False},
            "patternProperties",
            "back-reference",
            {"aa": None},
            {"aa": 1},
        ),
        (
            OBJECT | {"patternProperties": {"a": NULL, "b": NULL}},
            "patternProperties",
            "same key",
            {"ab": None},
            [],
        ),
        (INTEGER | {"not": {"const": 1}}, "not", "whole types", 1, 1.5),
        (INTEGER | {"if": {"minimum": 1}, "then": {"const": 2}}, "if", "not supported", 1, 1.5),
        ({"oneOf": [INTEGER, INTEGER | {"minimum": 1}]}, "oneOf", "told apart", 1, 1.5),
        (INTEGER | {"enum": [2**60]}, "enum", r"2\^53", 1, 1.5),
        (INTEGER | {"$ref": "https://example.com/a.json"}, "$ref", "nothing in this schema", 1, 1.5),
        (INTEGER | {"minimum": 2, "maximum": 1}, "maximum", "no valid value", 2, 1),
        (INTEGER | {"minimum": 2, "multipleOf": "3"}, "multipleOf", "must be a positive number", 2, 1),
        (OBJECT | {"minProperties": 2}, "minProperties", "may repeat", {}, []),
        (OBJECT | A_IS_ONE | {"maxProperties": 2}, "maxProperties", "optional keys", {"a": 1}, {"a": 2}),
    ],
)
async def test_only_the_keyword_at_fault_is_left_out(trials, place, schema, path, cause, good, bad):
    path, keyword = f"properties.v.{path}", path.rpartition(".")[2]
    with pytest.raises(ApiError, match=cause) as raised:
        await Enforced(around(schema), place).tried(trials)
    assert (raised.value.status, raised.value.param) == (400, "it")
    assert f"'{keyword}' at '{path}'" in str(raised.value)

    lax = await Enforced(around(schema), place, strict=False).tried(trials)
    assert [one.param for one in lax.ignored] == [f"it.{path}"]
    values = {"v": good, "n": 1}, {"v": bad, "n": 1}, {"v": good, "n": 1.5}, {"v": good}
    assert list(map(lax.takes, values)) == [True, False, False, False]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            OBJECT | {"properties": {"a": {"not": {}}, "b": {"$ref": "#/properties/a"}}},
            [{}],
            [{"a": 1}, {"b": 1}],
        ),
        (around({"not": {"type": ["string", "null"]}}), [{"v": 1, "n": 1}], [{"v": None, "n": 1}]),
        (OBJECT | {"oneOf": [tagged("a"), tagged("b")]}, [{"k": "b"}], [{}, {"k": "c"}]),
        (
            OBJECT
            | {
                "oneOf": [
                    {"required": [key], "properties": {key: NULL}, "additionalProperties": False}
                    for key in "ab"
                ]
            },
            [{"b": None}],
            [{}, {"a": None, "b": None}],
        ),
        (
            OBJECT
            | {
                "properties": {"a": INTEGER, "b": INTEGER},
                "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
            },
            [{"b": 1}, {"a": 1, "b": 2}],
            [{}],
        ),
        (
            OBJECT
            | {
                "anyOf": [
                    around(STRING),
                    {"properties": {"v": INTEGER}, "required": ["v"], "additionalProperties": False},
                ]
            },
            [{"v": "a", "n": 1}],
            [{"v": "a"}],
        ),
        (
            OBJECT | {"allOf": [A_IS_ONE], "properties": {"b": NULL}, "unevaluatedProperties": False},
            [{"a": 1, "b": None}],
            [{"c": 1}],
        ),
        (
            OBJECT | {"patternProperties": {"^(?!x)": INTEGER}, "additionalProperties": NULL},
            [{"a": 1, "x": None}],
            [{"a": None}, {"x": 1}],
        ),
        (OBJECT | A_IS_ONE | {"propertyNames": {"pattern": r"^b\b"}}, [{"b-": 1}], [{"a": 1}, {"bc": 1}]),
        (
            OBJECT | {"propertyNames": {"enum": ["a", "bc", 1], "maxLength": 1}},
            [{"a": 1}],
            [{"bc": 1}, {"1": 1}],
        ),
        (
            around({"$ref": "#one"}) | {"$defs": {"a": {"$anchor": "one", "const": 1}}},
            [{"v": 1, "n": 1}],
            [{"v": 2, "n": 1}],
        ),
        (
            around(STRING | {"uniqueItems": True, "deprecated": True, "maxLength": 2**53}),
            [{"v": "", "n": 1}],
            [],
        ),
        (
            around({"type": "number", "minimum": 0, "exclusiveMinimum": True}),
            [{"v": 1, "n": 1}],
            [{"v": 0, "n": 1}],
        ),
    ],
)
async def test_what_llguidance_lacks_is_rewritten(trials, place, schema, good, bad):
    enforced = await Enforced(schema, place).tried(trials)
    assert [one for one in good + bad if enforced.takes(one)] == good


@pytest.mark.parametrize("place", ["answer", "call"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (A_IS_ONE | {"additionalProperties": True}, r'{"a": 1, "b": "\u00e9"}', r'{"a": 1, "\u0061": 2}'),
        ({"allOf": [A_IS_ONE, {"required": ["b"]}]}, r'{"b": "\u00e9"}', r'{"b": 1, "\u0061": 2}'),
        (A_IS_ONE | {"additionalProperties": STRING}, '{"a": 1, "b": "é"}', r'{"a": 1, "\u0061": ""}'),
        ({"patternProperties": {"a": NULL}, "additionalProperties": True}, '{"b": 1}', r'{"\u0061": 1}'),
        ({"properties": {"\n": NULL}, "additionalProperties": {}}, r'{"\n": null}', r'{"\u000a": 1}'),
    ],
)
async def test_a_key_has_only_one_spelling(trials, place, schema, good, bad):
    enforced = await Enforced(schema, place).tried(trials)
    assert (enforced.takes(good), enforced.takes(bad)) == (True, False)


@pytest.mark.parametrize("keyword", [{"minProperties": 1}, {"enum": [{"n": 1}]}, {"dependencies": {"n": []}}])
async def test_what_tags_cannot_express_is_left_out_unless_strict(trials, keyword):
    schema, [name] = {"properties": {"n": INTEGER}} | keyword, keyword
    with pytest.raises(ApiError, match=f"'{name}' at '{name}'"):
        await Enforced(schema, "tags").tried(trials)
    lax = await Enforced(schema, "tags", strict=False).tried(trials)
    assert [one.param for one in lax.ignored] == [f"it.{name}"]
    assert (lax.takes({"n": 1}), lax.takes({"n": 1.5})) == (True, False)


async def test_any_number_of_faulty_tools_leaves_the_rest_enforced_and_the_report_short(trials):
    faulty = [around(STRING | {"pattern": pattern}) for pattern in [r"\p{Foo}"] * 5 + [REPEATS] * 40]
    tools = [Tool(f"f{n}", None, one, False, f"tools[{n}]") for n, one in enumerate([*faulty, around(NULL)])]
    grammar = await trials.choose(
        grammars_for(Chat([], tools=tools, tool_choice=ToolChoice("required")), ReplyLayout())
    )
    *named, rest = grammar.ignored
    assert [one.param for one in named] == [f"tools[{n}].properties.v.pattern" for n in range(MOST_IGNORED)]
    assert "13 more" in rest.reason
    parser = parser_for(grammar.source)
    for name, value in (("f4", "a"), ("f45", None)):
        calls = [TAGGED.write(name, json.dumps({"v": value, "n": n})) for n in (1, "1")]
        assert [takes(parser, one) for one in calls] == [True, False]


def doubling(keyword):
    definitions = {str(n): {keyword: [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(30)}
    return {"oneOf": [{"$ref": "#/$defs/0"}] * 9, "$defs": definitions | {"30": {"anyOf": [STRING, NULL]}}}


def inside_each_other():
    schema = {"enum": [*range(5000)]}
    for _ in range(50):
        schema = {"items": schema}
    return schema | {"properties": {str(n): {"$ref": "#" + "/items" * n} for n in range(50)}}


def with_lost_patterns():
    schema = {}
    for _ in range(25):
        schema = {
            "patternProperties": {REPEATS: schema},
            "additionalProperties": {},
            "unevaluatedProperties": {},
        }
    return schema


HOSTILE = {
    "patterns that fail, inside each other": with_lost_patterns(),
    "choices that double": doubling("oneOf"),
    "conjunctions that double": doubling("allOf"),
    "definitions inside each other": inside_each_other(),
    "many branches": {"oneOf": [OBJECT | {"required": [str(n)]} for n in range(1000)]},
    "many automata": {"properties": {str(n): {"pattern": f"(?=a.{{{20 + n}}}$)"} for n in range(200)}},
    "a long repeat": {"properties": {"a": {"pattern": r"\b(?:(?:a{999999}){999999}){999999}"}}},
    "one long result, used often": {
        "properties": {str(n): {"pattern": "^[a-]{1,63}(?<!-)$"} for n in range(999)}
    },
    "many names for a large value": {
        "propertyNames": {"enum": [*map(str, range(2000))]},
        "additionalProperties": {"enum": [*range(2000)]},
    },
}


@pytest.mark.parametrize("place", ["answer", "tags", "gemma"])
@pytest.mark.parametrize("name", HOSTILE)
async def test_rewriting_is_bounded(name, place):
    began = time.thread_time()
    source = Enforced(HOSTILE[name], place, strict=False).grammars[0].source
    assert time.thread_time() - began < 3
    assert len(source) < 3_000_000
