"""Fifty requests for JSON, each with a schema that leans on other keywords."""

STRING, INTEGER, NUMBER, BOOLEAN = ({"type": name} for name in ("string", "integer", "number", "boolean"))


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def array(items, least=0, most=None):
    return {"type": "array", "items": items, "minItems": least} | ({"maxItems": most} if most else {})


def formatted(name):
    return STRING | {"format": name}


def matching(pattern):
    return STRING | {"pattern": pattern}


def nested(depth):
    return closed(inner=nested(depth - 1)) if depth else BOOLEAN


POINT = closed(x=INTEGER, y=INTEGER)
TREE = closed(name=STRING, children=array({"$ref": "#/$defs/tree"}, 0, 2))
CAT, DOG = closed(kind={"const": "cat"}, lives=INTEGER), closed(kind={"const": "dog"}, breed=STRING)

SCHEMAS = {
    "Invent a person.": closed(name=STRING, age=INTEGER),
    "Name the capital of France.": closed(city=STRING),
    "Is ice cold?": BOOLEAN,
    "How many legs has a spider?": INTEGER,
    "What is half of seven?": NUMBER,
    "Say one word.": STRING,
    "Give nothing.": {"type": "null"},
    "Pick a colour.": {"enum": ["red", "green", "blue"]},
    "Pick anything.": {"enum": [1, "two", None, [3], {"four": 4}]},
    "Say the password.": closed(word={"const": 'Grüße "海" 🌊\n'}),
    "List three fruits.": array(STRING, 3, 3),
    "List a few primes.": array(INTEGER, 1, 5),
    "List the primary colours.": closed(colours=array(STRING)),
    "Give a 2 by 2 matrix.": array(array(INTEGER, 2, 2), 2, 2),
    "Give a name and a score.": {
        "type": "array",
        "prefixItems": [STRING, NUMBER],
        "items": False,
        "minItems": 2,
    },
    "Roll a die.": closed(roll=INTEGER | {"minimum": 1, "maximum": 6}),
    "How sure are you?": closed(confidence=NUMBER | {"minimum": 0, "maximum": 1}),
    "How cold is Antarctica?": closed(celsius=INTEGER | {"exclusiveMaximum": 0, "minimum": -90}),
    "Give a multiple of five.": closed(value=INTEGER | {"multipleOf": 5, "minimum": 5, "maximum": 500}),
    "Write a slogan.": closed(slogan=STRING | {"minLength": 10, "maxLength": 40}),
    "Give a postal code.": closed(code=matching("^[0-9]{5}$")),
    "Give a colour in hex.": closed(hex=matching("^#[0-9a-f]{6}$")),
    "Give a version number.": closed(version=matching(r"^\d{1,2}\.\d{1,2}\.\d{1,2}$")),
    "When did people first land on the Moon?": closed(day=formatted("date")),
    "When is the meeting?": closed(at=formatted("date-time")),
    "Invent an email address.": closed(email=formatted("email")),
    "Invent an id.": closed(id=formatted("uuid")),
    "Give a private IP address.": closed(address=formatted("ipv4")),
    "Give a middle name, if any.": closed(middle={"type": ["string", "null"]}),
    "Give a number or a word.": closed(value={"anyOf": [INTEGER, STRING]}),
    "Describe a pet.": {"oneOf": [CAT, DOG]},
    "Describe two pets.": closed(pets=array({"anyOf": [CAT, DOG]}, 2, 2)),
    "Describe a book.": {
        "allOf": [
            {"properties": {"title": STRING}, "required": ["title"]},
            closed(title=STRING, year=INTEGER),
        ]
    },
    "Draw a line.": closed(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
    | {"$defs": {"point": POINT}},
    "Give a small family tree.": {"$ref": "#/$defs/tree", "$defs": {"tree": TREE}},
    "Give a short linked list.": closed(value=INTEGER, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "Describe a car.": closed(make=STRING, model=STRING, electric=BOOLEAN) | {"required": ["make"]},
    "Describe a city.": {"type": "object", "properties": {"name": STRING}, "required": ["name"]},
    "Count three kinds of fruit.": {"type": "object", "additionalProperties": INTEGER, "maxProperties": 3},
    "Give some flags.": closed() | {"patternProperties": {"^is_[a-z]{2,8}$": BOOLEAN}, "maxProperties": 2},
    "Give an empty object.": closed(),
    "Say hello as JSON.": {"type": "object"},
    "Go deep.": nested(12),
    "Fill in the form.": closed(**{"first name": STRING, "größe": INTEGER, 'a"b': BOOLEAN}),
    "Where does the president live?": closed(address=closed(street=STRING, city=STRING, country=STRING)),
    "Order a pizza.": closed(items=array(closed(name=STRING, count=INTEGER), 1, 2), paid=BOOLEAN),
    "Judge the review: I loved it.": closed(sentiment={"enum": ["positive", "negative"]}, reason=STRING),
    "Where is Rome?": closed(
        latitude=NUMBER | {"minimum": -90, "maximum": 90},
        longitude=NUMBER | {"minimum": -180, "maximum": 180},
    ),
    "Which days are the weekend?": array({"enum": ["Fri", "Sat", "Sun"]}, 1, 3),
    "Plan a task.": closed(
        title=STRING | {"description": "A few words."},
        priority={"enum": [1, 2, 3]},
        done=BOOLEAN | {"default": False},
        tags=array(STRING, 0, 2),
    ),
}
