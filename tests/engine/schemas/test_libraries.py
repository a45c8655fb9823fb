"""What pydantic and zod emit is enforced in strict mode, wherever a schema can go."""

import datetime as dt
import enum
import ipaddress
import json
import os
import re
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import anthropic
import jsonschema
import pytest
import regex
from openai.lib._pydantic import to_strict_json_schema
from pydantic import UUID4, BaseModel, Field, RootModel, StringConstraints, create_model

from tests.support.walks import PLACES, Enforced

pytestmark = pytest.mark.asyncio(loop_scope="module")

WALKS = int(os.environ.get("SCHEMA_WALKS", 4))
ZOD = [json.loads(line) for line in Path(__file__).with_name("zod.jsonl").read_text().splitlines()]
ID = "123e4567-e89b-42d3-a456-426614174000"


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: bool = True


class Dog(BaseModel):
    kind: Literal["dog", "pup"] = "dog"
    name: str = ""


class Leaf(BaseModel):
    op: Literal[1] = 1


class Pair(BaseModel):
    op: Literal[2] = 2
    left: "Annotated[Leaf | Pair, Field(discriminator='op')]"


class Tabby(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["tabby"] = "tabby"


class Sphynx(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["none"] = "none"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Breed = Annotated[Annotated[Tabby | Sphynx, Field(discriminator="coat")] | Dog, Field(discriminator="kind")]
CAT, DOG = {"kind": "cat", "lives": False}, {"kind": "pup", "name": "12"}
# As pydantic 2.12 writes `Decimal`, and the same with `decimal_places=2`. Later releases give no pattern.
DECIMALS = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d{0,2}0*$"


def having(annotation, *values):
    return create_model("It", v=(annotation, ...)), [{"v": one} for one in values]


def decimal(pattern):
    return Annotated[Decimal, Field(json_schema_extra={"anyOf": [{"type": "string", "pattern": pattern}]})]


MODELS = {
    "tagged union": having(Pet, CAT, DOG),
    "optional union": having(Pet | None, CAT, None),
    "nested union": having(Breed, {"kind": "cat", "coat": "none"}, DOG),
    "recursive union": having(Pair, {"op": 2, "left": {"op": 2, "left": {"op": 1}}}),
    "root union": (RootModel[Pet], [CAT, DOG]),
    "date": having(dt.date, "2024-02-29"),
    "datetime": having(dt.datetime, "2024-01-02T03:04:05.6Z"),
    "uuid": having(uuid.UUID, ID),
    "address": having(ipaddress.IPv4Address, "10.0.0.1"),
    "optional": having(str | None, "12", None),
}
# The SDKs' transforms close every dict, or move these constraints into descriptions.
ONLY_AS_THEY_ARE = {
    "enum keys": having(dict[Colour, bool], {"red": True, "green": False}, {"green": True}, {}),
    "root enum keys": (RootModel[dict[Colour, int]], [{"red": 1}]),
    "literal keys": having(Annotated[dict[Literal["a", "b"], Pet], Field(min_length=1)], {"b": CAT}),
    "date keys": having(dict[dt.date, bool], {"2024-02-29": True}),
    "pattern keys": having(
        dict[Annotated[str, StringConstraints(pattern="^a", max_length=3)], int], {"ab": 1}
    ),
    "tuple": having(tuple[int, str], [1, "a"]),
    "uuid4": having(UUID4, ID),
    "ipv6": having(ipaddress.IPv6Address, "::1", "1:2:3:4:5:6:7:8", "1::"),
    "decimal": having(decimal(DECIMALS[0]), "-1.50", ".5"),
    "decimal places": having(decimal(DECIMALS[1]), "1.50"),
}
EMITTERS = {
    "pydantic": lambda model: model.model_json_schema(),
    "openai": to_strict_json_schema,
    "anthropic": anthropic.transform_schema,
}
EMITTED = [(name, emitter) for name in MODELS for emitter in EMITTERS]
EMITTED += [(name, "pydantic") for name in ONLY_AS_THEY_ARE]


def _pattern(validator, pattern, instance, schema):
    """Python's `re` has no Unicode properties."""
    if isinstance(instance, str) and not regex.search(pattern, instance):
        yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")


async def random_values(schema, valid, trials):
    """Checks the schema in each place, and returns the values that it checked."""
    kind = jsonschema.validators.validator_for(schema)
    validator = jsonschema.validators.extend(kind, {"pattern": _pattern})(schema)
    values = []
    for place in PLACES:
        enforced = await Enforced(schema, place).tried(trials)
        assert [one for one in valid if enforced.takes(one)] == valid, place
        values += enforced.random_values(WALKS, hints=re.findall('"([^"]+)"', json.dumps(valid)))
    assert values
    for value in values:
        validator.validate(value)
    return values


@pytest.mark.parametrize(("name", "emitter"), EMITTED)
async def test_what_pydantic_emits(trials, name, emitter):
    model, valid = (MODELS | ONLY_AS_THEY_ARE)[name]
    for value in await random_values(EMITTERS[emitter](model), valid, trials):
        model.model_validate_json(json.dumps(value))


@pytest.mark.parametrize("case", ZOD, ids=lambda case: case["expression"])
async def test_what_zod_emits(trials, case):
    await random_values(case["schema"], case["valid"], trials)
