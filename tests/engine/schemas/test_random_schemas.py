"""Random schemas, sound and not. `SCHEMA_SEEDS=2000` makes a longer run."""

import os
import random

import jsonschema
import pytest

from saltgate.engine.text.cases import ASSERTING
from saltgate.gateway.errors import ApiError
from tests.support.walks import PLACES, Enforced

pytestmark = pytest.mark.asyncio(loop_scope="module")

SEEDS = range(int(os.environ.get("SCHEMA_SEEDS", 30)))
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
VALUES = ["a", "b", "1", "null", "[]", 1, 2.5, True, None, [], {"a": 1}]
HINTS = ['"a"', '"b"', r'"\u0061"', r'"\u0062"', "a", "b", "1", "null", "True", "[]", "{}", "\n</function>"]


def some(dice, options):
    return dice.sample(options, dice.randint(1, 2))


def keywords_of_objects(dice, part):
    return {
        "properties": lambda: {key: part() for key in some(dice, "abc")},
        "required": lambda: some(dice, "abc"),
        "additionalProperties": part,
        "patternProperties": lambda: {dice.choice(["^a", "^(?!a)", "b$"]): part()},
        "propertyNames": lambda: dice.choice(
            [{"enum": some(dice, "abc")}, {"maxLength": 1}, {"pattern": "^[ab]"}]
        ),
        "unevaluatedProperties": lambda: False,
    }


def random_schema(dice, depth, *, is_object=False):
    if not is_object and dice.random() < 0.15:
        return dice.choice([True, False, {"not": {}}, {"$ref": "#/$defs/it"}])

    def part():
        return random_schema(dice, depth - 1)

    def branches():
        return [random_schema(dice, depth - 1, is_object=is_object) for _ in range(2)]

    makers = {
        "enum": lambda: some(dice, VALUES),
        "const": lambda: dice.choice(VALUES),
        "not": lambda: {"type": some(dice, TYPES)},
        "minimum": lambda: 1,
        "maxLength": lambda: dice.choice([1, 4]),
        "pattern": lambda: dice.choice([r"^[ab1]+$", r"^(?!a)[ -~]{0,4}$"]),
    }
    makers = {"required": lambda: some(dice, "abc")} if is_object else makers
    if depth > 0 or is_object:
        makers |= keywords_of_objects(dice, part) | {"items": part, "maxProperties": lambda: 1}
    if depth > 0:
        makers |= dict.fromkeys(["anyOf", "oneOf", "allOf"], branches)
    chosen = dice.sample(sorted(makers), dice.randint(0, 2))
    if is_object and dice.random() < 0.7:
        chosen.insert(dice.randint(0, len(chosen)), "properties")
    declared = (
        {"type": "object" if is_object else some(dice, TYPES)} if is_object or dice.random() < 0.6 else {}
    )
    return declared | {keyword: makers[keyword]() for keyword in chosen}


def random_json(dice, depth):
    if not depth or dice.random() < 0.2:
        return dice.choice([*VALUES, *TYPES, "#", "#/anyOf/0", -1, 1e300, 2**70, "("])
    if dice.random() < 0.25:
        return [random_json(dice, depth - 1) for _ in range(dice.randint(0, 2))]
    return {key: random_json(dice, depth - 1) for key in dice.sample([*sorted(ASSERTING), "a", "b"], 5)}


async def test_a_strict_schema_is_refused_or_every_reply_is_valid(trials):
    checked = 0
    for seed in SEEDS:
        dice = random.Random(seed)
        schema = random_schema(dice, 2, is_object=True) | {
            "$defs": {"it": random_schema(dice, 0, is_object=True)}
        }
        schema["$defs"]["it"] |= {"type": ["object", "null"]}
        for place in (*PLACES, "glm", "gemma"):
            try:
                enforced = await Enforced(schema, place).tried(trials)
            except ApiError:
                continue
            for value in enforced.random_values(4, HINTS, seed):
                assert jsonschema.Draft202012Validator(schema).is_valid(value), (seed, place, schema, value)
                checked += 1
    assert checked > len(SEEDS)


async def test_nothing_is_refused_unless_it_is_strict(trials):
    for seed in SEEDS:
        dice = random.Random(seed)
        schema = {
            "properties": {"a": random_json(dice, 3)},
            dice.choice(sorted(ASSERTING)): random_json(dice, 3),
        }
        for place in ("answer", "tags"):
            await Enforced(schema, place, strict=False).tried(trials)
