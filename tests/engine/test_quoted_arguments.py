"""Arguments in Gemma 4's notation: what the grammar lets through, and the JSON that it is read as."""

import json

import pytest

from saltgate.engine.grammar.source import grammars_for
from saltgate.engine.text.chat import Chat, Tool
from saltgate.engine.text.formats import GEMMA_4, ReplyLayout
from saltgate.engine.text.reader import ReplyReader
from tests.support.replies import read_however_cut
from tests.support.walks import parser_for, takes

LAYOUT = ReplyLayout(GEMMA_4)
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
PAIR = {"type": "object", "properties": {"b": INTEGER, "A": INTEGER}, "additionalProperties": False}


def call(value):
    """With a `'` for each of the model's quotes."""
    return GEMMA_4.write("f", f"{{v:{value}}}".replace("'", GEMMA_4.notation.quote))


def check(tool, good, bad):
    parser = parser_for(grammars_for(Chat([], tools=[tool]), LAYOUT)[0].source)
    assert [text for text in [*good, *bad] if takes(parser, call(text))] == [*good]
    for text, value in good.items():
        [(_, arguments)] = read_however_cut(call(text), LAYOUT, [tool])
        assert repr(json.loads(arguments)) == repr({"v": value})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING, {"''": "", "'\\ \"é\n},<|\"'": '\\ "é\n},<|"'}, ['"a"', "1", "'a'b'"]),
        (STRING | {"pattern": "^a", "maxLength": 2}, {"'a\n'": "a\n"}, ["'b'", "'abc'"]),
        ({"enum": ["1", 2, None]}, {"'1'": "1", "2": 2, "null": None}, ["1", "'2'"]),
        ({"anyOf": [INTEGER | {"minimum": 3}, {"type": "null"}]}, {"3": 3, "None": None}, ["2", "3.5"]),
        (
            {"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2},
            {"[1,2]": [1, 2]},
            ["[]", "[1,2,3]"],
        ),
        (PAIR, {"{}": {}, "{b:1}": {"b": 1}, "{A:1,b:2}": {"A": 1, "b": 2}}, ["{,b:1}", "{A:1,}", "{c:1}"]),
        (
            PAIR | {"required": ["b"], "additionalProperties": STRING},
            {"{b:1,c d:''}": {"b": 1, "c d": ""}},
            ["{A:1}", "{b:1,b:''}"],
        ),
        ({"$ref": "#/$defs/tree"}, {"{kids:[{kids:[]},{}]}": {"kids": [{"kids": []}, {}]}}, ["{kids:[1]}"]),
        # These can only be enforced in JSON.
        ({"type": "object", "required": ["a:b"]}, {'{"a:b": "\\"}"}': {"a:b": '"}'}}, ["{a:b:1}"]),
        ({"const": [{"a": True}]}, {'[{"a":true}]': [{"a": True}]}, ["[{a:true}]"]),
    ],
)
def test_a_value_is_held_to_its_schema(schema, good, bad):
    whole = {"properties": {"v": schema}, "required": ["v"], "$defs": {"tree": TREE}}
    check(Tool("f", None, whole, True, "p"), good, bad)


def test_a_tool_that_is_not_enforced_takes_anything_that_makes_json():
    good = {"{None:None,'a:b':[-1.5e3,true,{}]}": {"None": None, "a:b": [-1500.0, True, {}]}}
    check(Tool("f", None, {}, False, "p"), good, ["word", "[1", "{a}"])


def test_a_string_is_sent_before_it_ends():
    parts = ReplyReader(LAYOUT, [Tool("f", None, {}, False, "")]).read(
        call("'So far'").split(" far")[0], 1, is_last=False
    )
    assert "".join(part.text for part in parts) == '{"v": "So'
