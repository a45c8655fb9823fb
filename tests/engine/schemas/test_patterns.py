"""A translated pattern matches just what the caller's does."""

import random
import re
from itertools import product

import pytest

from saltgate.engine.grammar.notation import regex
from saltgate.engine.grammar.patterns.nodes import PatternError
from saltgate.engine.grammar.patterns.translator import Translator
from tests.support.walks import parser_for, takes

TEXTS = ["".join(letters) for size in range(5) for letters in product("ab-", repeat=size)]


def matching(pattern, texts):
    terminal = " & ".join(map(regex, Translator().conjuncts(pattern)))
    parser = parser_for(f'start: "#" IT | "!"\nIT: "=" ({terminal})')
    return [text for text in texts if takes(parser, f"#={text}")]


def random_pattern(dice, depth=3):
    if not depth or dice.random() < 0.2:
        return dice.choice(["a", "b", "-", ".", "[^a]", r"\w", "^", "$", r"\b", "(?<=a)", "(?<!ab)", ""])
    forms = ["{}{}", "{}{}", "^{}{}", "(?:{}|{})", "({})*{}", "(?:{}){{1,2}}?{}", "(?={}){}", "(?!{}){}"]
    return dice.choice(forms).format(random_pattern(dice, depth - 1), random_pattern(dice, depth - 1))


def test_random_patterns_match_what_python_does():
    dice = random.Random(0)
    for pattern in (random_pattern(dice) for _ in range(100)):
        expected = [text for text in TEXTS if re.search(pattern, text)]
        assert matching(pattern, TEXTS) == expected, pattern
        assert [text for text in TEXTS[:13] if Translator().matches(pattern, text)] == [
            text for text in expected if len(text) < 3
        ]


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^(?<year>\d{2})(?P<rest>\/\-\ \é)$", ["12/- é"], ["١٢/- é"]),
        (r"^\u00e9\u{1F30A}\ud83c\udf0a\x41\U0001F30A\cJ\0$", ["é🌊🌊A🌊\n\0"], []),
        (r"^[\u0000-\uffff]$", ["a", "\uffff"], ["🌊"]),
        (r"^[\w-.][a-z0-9-_][[\b]$", ["-_[", ".a\b"], ["/a[", "-A["]),
        (r"^[^][]a]{x}a{,2}]$", ["\n]{x}aa]"], ["\n]{x}aaa]"]),
        (r"\A\p{Lu}[\p{L}\d][[:digit:]]\Z", ["Éé1"], ["éé1"]),
        (r"(?i)^(?!root$)[^b-d]+(?-i:x)?$", ["Roots", "AX"], ["ROOT", "B"]),
        (r"(?i)^[^é]$", ["e"], ["É"]),
        ("(?x) ^ a + # many\n b (?#one) $", ["aab"], ["a b"]),
        (r"(?m)^b$", ["a\nb\nc"], ["ab"]),
        (r"^(?s:.).\Bb$", ["\nab"], ["a\rb", "a-b"]),
        (r"^\s\S[^\s][\s\S]$", ["\xa0aa\x1c"], ["\x1caaa", " \ufeffaa", " a\x85a"]),
        (r"^(?!-)[a-z-]{1,63}(?<!-)$", ["a-b", "a" * 63], ["-a", "a-", "a" * 64]),
        (r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,20}|(?=[\d.]{1,29}0*$)\d{0,20}\.\d{0,8}0*$)", ["1.5"], ["-."]),
    ],
)
def test_the_syntax_of_ecmascript_python_and_rust(pattern, good, bad):
    assert matching(pattern, good + bad) == good


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"(a)\1", "back-reference"),
        (r"(?<a>.)\k<a>", "back-reference"),
        ("(?P<a>.)(?P=a)", "back-reference"),
        ("(?>a)", "kind of group"),
        ("(a)(?(1)b)", "kind of group"),
        ("a*+", "possessive"),
        (r"\p{L}\b", "Unicode class"),
        (r"(?<=\ba)", "inside a look-behind"),
        (r"[\w&&[^_]]", "operation"),
        (r"\h", "escape"),
        ("a)", "closes no group"),
        ("[a", "ends inside"),
        ("a\\", "ends inside"),
        ("*", "nothing to repeat"),
        ("[b-a]", "backwards"),
        ("a{2,1}", "count"),
        (r"\u{110000}", "not a character"),
        ("(" * 51, "nested"),
    ],
)
def test_what_cannot_be_translated_is_named(pattern, cause):
    with pytest.raises(PatternError, match=cause):
        Translator().conjuncts(pattern)
