"""One schema in each place where it can be enforced, and random replies that its grammar lets through."""

import json
import random
from dataclasses import astuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from saltgate.engine.grammar.source import grammars_for
from saltgate.engine.text.chat import Chat, JsonAnswer, Tool, ToolChoice
from saltgate.engine.text.formats import GEMMA_4, GLM_4_5, PARAMETERS, TAGGED, ReplyLayout
from saltgate.engine.text.notations import TagNotation
from saltgate.engine.text.parameters import Parameters
from tests.support.replies import read

PLACES = "answer", "call", "tags"

_FORMATS = {"answer": TAGGED, "call": TAGGED, "tags": PARAMETERS, "glm": GLM_4_5, "gemma": GEMMA_4}
_BYTES = LLTokenizer("byte")
_END = _BYTES.eos_token
_WEIGHTS = np.array([0.02 if byte < 0x20 or byte > 0x7E else 1 for byte in range(256)])
_WEIGHTS[list(b'"\\u06]}@.\n')] = 8
_LONGEST = 600


def parser_for(source):
    parser = LLMatcher(_BYTES, source, log_level=0)
    assert not parser.get_error()
    return parser


def takes(parser, text):
    parser = parser.deep_copy()
    return parser.try_consume_tokens(list(text.encode())) == len(text.encode()) and parser.is_accepting()


def walk(parser, dice, hints=()):
    """A random reply, or `None` if it grew long. It often tries one of the `hints`."""
    parser, reply = parser.deep_copy(), bytearray()
    while len(reply) < _LONGEST:
        allowed = np.unpackbits(np.frombuffer(parser.compute_bitmask(), np.uint8), bitorder="little")
        assert not parser.is_error(), (parser.get_error(), reply)
        sums = np.cumsum(allowed[:255] * _WEIGHTS[:255])
        if allowed[_END] and (not sums[-1] or dice.random() < 0.2):
            return reply.decode()
        piece = list(dice.choice(hints).encode()) if hints and dice.random() < 0.2 else []
        if not piece or parser.validate_tokens(piece) < len(piece):
            piece = [int(np.searchsorted(sums, dice.random() * sums[-1], "right"))]
        parser.consume_tokens(piece)
        reply += bytes(piece)
    return None


class Enforced:
    """A schema as a JSON format, as a tool's in a JSON call, or as a tool's in another notation."""

    def __init__(self, schema, place, *, strict=True):
        self.place = place
        self.tool = Tool("f", None, schema, strict, "it")
        self.layout = ReplyLayout(_FORMATS[place])
        calling = Chat([], tools=[self.tool], tool_choice=ToolChoice("required", parallel=False))
        chat = Chat([], answer=JsonAnswer(schema, "it", strict)) if place == "answer" else calling
        self.grammars = grammars_for(chat, self.layout)

    async def tried(self, trials):
        grammar = await trials.choose(self.grammars)
        self.ignored, self._parser = grammar.ignored, parser_for(grammar.source)
        return self

    def takes(self, value):
        """Whether the value can be written, in a way that is read back as it."""
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if isinstance(tags := self.layout.calls.notation, TagNotation):
            parameters = Parameters(self.tool.parameters)
            text = "".join(_tag(tags, key, one, parameters.of(key)) for key, one in value.items()) + tags.end
        reply = text if self.place == "answer" else self.layout.calls.write("f", text)
        return takes(self._parser, reply) and (isinstance(value, str) or self._value_in(reply) == value)

    def random_values(self, count, hints=(), seed=0):
        dice, hints = random.Random(seed), [*hints, *astuple(self.layout.calls.notation)]
        return [self._value_in(one) for _ in range(count) if (one := walk(self._parser, dice, hints))]

    def _value_in(self, reply):
        return json.loads(reply if self.place == "answer" else read([reply], self.layout, [self.tool])[0][1])


def _tag(tags, key, value, parameter):
    is_bare = isinstance(value, str) and not parameter.is_quoted
    text = value if is_bare else json.dumps(value, ensure_ascii=False)
    return tags.key + key + tags.end_key + text + tags.end_value
