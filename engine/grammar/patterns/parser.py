"""Reads a regular expression in ECMAScript's syntax, with what Python and Rust add to it."""

import re

from saltgate.engine.grammar.patterns.nodes import (
    ANY_CHAR,
    EMPTY,
    END,
    LAST_CODE_POINT,
    START,
    Chars,
    Look,
    Node,
    PatternError,
    Ranges,
    Repeat,
    UnicodeClass,
    choice,
    complement,
    concat,
    merged,
    written_members,
)

_DEEPEST = 50


def _ranges_of(characters: str) -> Ranges:
    return merged((ord(one), ord(one)) for one in characters)


_DIGIT = ((0x30, 0x39),)
_LETTERS = (0x41, 0x5A), (0x61, 0x7A)
_WORD = merged([*_DIGIT, *_LETTERS, *_ranges_of("_")])
_SHORTHANDS = {"d": _DIGIT, "D": complement(_DIGIT), "w": _WORD, "W": complement(_WORD)}
# Dialects differ on these. Each pair has what all of them mean, and what any of them does.
_SPACE = merged([(0x09, 0x0D), (0x2000, 0x200A), *_ranges_of(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000")])
_SPACES = _SPACE, merged([*_SPACE, (0x1C, 0x1F), *_ranges_of("\x85\ufeff")])
_NOT_SPACES = complement(_SPACES[1]), complement(_SPACES[0])
_DOTS = Chars(complement(_ranges_of("\n\r\u2028\u2029"))), Chars(complement(_ranges_of("\n")))

_AFTER_WORD, _AFTER_NO_WORD, _BEFORE_WORD, _BEFORE_NO_WORD = (
    Look(Chars(_WORD), is_ahead, is_negated) for is_ahead in (False, True) for is_negated in (False, True)
)
_ASSERTIONS = {
    "b": choice(concat(_AFTER_WORD, _BEFORE_NO_WORD), concat(_AFTER_NO_WORD, _BEFORE_WORD)),
    "B": choice(concat(_AFTER_WORD, _BEFORE_WORD), concat(_AFTER_NO_WORD, _BEFORE_NO_WORD)),
    "A": START,
    "Z": END,
    "z": END,
}
_ANCHORS = {"^": START, "$": END}
_LINE_ANCHORS = {sign: Look(_DOTS[1], sign == "$", is_negated=True) for sign in _ANCHORS}
_CONTROLS = {"a": 0x07, "b": 0x08, "t": 0x09, "n": 0x0A, "v": 0x0B, "f": 0x0C, "r": 0x0D}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_QUANTIFIER = re.compile(r"(?:([*+?])|\{(?=,?[0-9])([0-9]*+)(,?)([0-9]*+)\})([?+]?)")
_GROUP = re.compile(
    r"\?(?:(?P<look><?[=!])|P?<[\w$]++>|(?P<on>[aimsux]*+)(?:-(?P<off>[imsx]++))?(?P<end>[:)])|(?P<comment>#[^)]*+\)))"
)
_FREE_SPACE = re.compile(r"(?:\s++|#.*+)++")
_CODE = re.compile(
    r"u(?P<high>d[89ab][0-9a-f]{2})\\u(?P<low>d[c-f][0-9a-f]{2})"
    r"|(?-i:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|[xu]\{[0-9A-Fa-f]{1,6}\})",
    re.IGNORECASE,
)
_OTHER_CODE = re.compile("c([A-Za-z])|0[0-7]{0,2}")
_PROPERTY = re.compile(r"[pP](?:[A-Z]|\{[\w=]{1,64}\})", re.ASCII)
_POSIX_CLASS = re.compile(r"\[:\^?[a-z]{4,6}:\]")
# ECMAScript's `[]` and `[^]` are whole classes. Elsewhere that bracket is a member, and another one follows.
_BRACKET_AS_MEMBER = re.compile(r"\](?=(?:\\.|[^\\\[\]])*+\])")
_SET_OPERATION = re.compile(r"(?:&&|--|~~)(?=\[)")
_RANGE = re.compile(r"-(?!\])")

_Member = int | Ranges | str
"""Of a class: a character, a shorthand such as `\\d`, or the text of a Unicode property."""


def parse(pattern: str) -> Node:
    """Raises `PatternError`."""
    return _Parser(pattern).whole()


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._text, self._position = pattern, 0
        self._flags: set[str] = set()
        self._depth = 0
        self._is_negated = False  # then the widest reading of a class lets the fewest strings through

    def whole(self) -> Node:
        node = self._choice()
        if self._position < len(self._text):
            raise PatternError("has a ')' that closes no group")
        return node

    def _choice(self) -> Node:
        options = [self._concat()]
        while self._skip("|"):
            options.append(self._concat())
        return choice(*options)

    def _concat(self) -> Node:
        items = []
        while self._next_after_space() not in ("", "|", ")"):
            items.append(self._repeated(self._atom()))
        return concat(*items)

    def _repeated(self, item: Node) -> Node:
        if not self._next_after_space() or not (found := self._take(_QUANTIFIER)):
            return item
        sign, least, comma, most, manner = found.groups()
        if manner == "+":
            raise PatternError("has a possessive quantifier")
        if sign:
            return Repeat(item, *_COUNTS[sign])
        most = most if comma else least
        if max(len(least), len(most)) > 9 or (most and int(least or 0) > int(most)):
            raise PatternError("has a count that is out of range")
        return Repeat(item, int(least or 0), int(most) if most else None)

    def _atom(self) -> Node:
        match character := self._character():
            case "(":
                return self._group()
            case "[":
                return self._class()
            case ".":
                return ANY_CHAR if "s" in self._flags else _DOTS[self._is_negated]
            case "^" | "$":
                return (_LINE_ANCHORS if "m" in self._flags else _ANCHORS)[character]
            case "*" | "+" | "?":
                raise PatternError(f"has a '{character}' with nothing to repeat")
            case "\\" if self._next() in _ASSERTIONS:
                return _ASSERTIONS[self._character()]
        member = self._escape(self._is_negated) if character == "\\" else ord(character)
        return self._one_of([member], is_negated=False)

    def _group(self) -> Node:
        opening = found.groupdict("") if (found := self._take(_GROUP)) else {}
        if not found and self._next() == "?":
            raise PatternError(
                "has a back-reference" if self._skip("?P=") else "has an unsupported kind of group"
            )
        outside = self._flags, self._depth, self._is_negated
        self._flags = (self._flags | set(opening.get("on", ""))) - set(opening.get("off", ""))
        if opening.get("comment") or opening.get("end") == ")":
            return EMPTY
        look = opening.get("look", "")
        self._depth, self._is_negated = self._depth + 1, self._is_negated != ("!" in look)
        if self._depth > _DEEPEST:
            raise PatternError(f"has groups nested more than {_DEEPEST} deep")
        body = self._choice()
        if not self._skip(")"):
            raise PatternError("has an unclosed group")
        self._flags, self._depth, self._is_negated = outside
        return Look(body, is_ahead="<" not in look, is_negated="!" in look) if look else body

    def _class(self) -> Node:
        is_negated = self._skip("^")
        members: list[_Member] = [ord("]")] if self._take(_BRACKET_AS_MEMBER) else []
        while not self._skip("]"):
            first = self._member(is_negated != self._is_negated)
            if not (isinstance(first, int) and self._take(_RANGE)):
                members.append(first)
            elif not isinstance(last := self._member(is_negated != self._is_negated), int):
                members += first, ord("-"), last
            elif first <= last:
                members.append(((first, last),))
            else:
                raise PatternError("has a range that runs backwards")
        if any(
            space in members and other in members for space, other in zip(_SPACES, _NOT_SPACES, strict=True)
        ):
            members.append(ANY_CHAR.ranges)  # whatever a dialect means by either
        return self._one_of(members, is_negated=is_negated)

    def _member(self, is_wide: bool) -> _Member:
        if self._take(_SET_OPERATION):
            raise PatternError("has an operation on classes")
        if posix := self._take(_POSIX_CLASS):
            return posix[0]
        return self._escape(is_wide) if (character := self._character()) == "\\" else ord(character)

    def _escape(self, is_wide: bool) -> _Member:
        if found := self._take(_PROPERTY):
            return f"\\{found[0]}"
        if found := self._take(_CODE):
            if found["high"]:
                return 0x10000 + (int(found["high"], 16) - 0xD800) * 0x400 + int(found["low"], 16) - 0xDC00
            if (code := int(found[0][1:].strip("{}"), 16)) > LAST_CODE_POINT:
                raise PatternError(f"has '\\{found[0]}', which is not a character")
            return code
        if found := self._take(_OTHER_CODE):
            return ord(found[1]) % 32 if found[1] else int(found[0], 8)
        letter = self._character()
        if letter in "sS":
            return (_SPACES if letter == "s" else _NOT_SPACES)[is_wide]
        if letter in _SHORTHANDS:
            return _SHORTHANDS[letter]
        if letter in "123456789k":
            raise PatternError("has a back-reference")
        if letter.isascii() and letter.isalpha() and letter not in _CONTROLS:
            raise PatternError(f"has the unsupported escape '\\{letter}'")
        return _CONTROLS.get(letter, ord(letter))

    def _one_of(self, members: list[_Member], *, is_negated: bool) -> Node:
        properties = "".join(one for one in members if isinstance(one, str))
        sets = [((one, one),) if isinstance(one, int) else one for one in members if not isinstance(one, str)]
        ranges, folds = merged(pair for one in sets for pair in one), "i" in self._flags
        if properties or (folds and any(last > 0x7F for _, last in ranges)):
            text = f"[{'^' if is_negated else ''}{written_members(ranges)}{properties}]"
            return UnicodeClass(f"(?i:{text})" if folds else text)
        if folds:
            letters = [(max(first, a), min(last, z)) for first, last in ranges for a, z in _LETTERS]
            ranges = merged(
                [*ranges, *((first ^ 0x20, last ^ 0x20) for first, last in letters if first <= last)]
            )
        return Chars(complement(ranges) if is_negated else ranges)

    def _next(self) -> str:
        return self._text[self._position : self._position + 1]

    def _next_after_space(self) -> str:
        if "x" in self._flags:
            self._take(_FREE_SPACE)
        return self._next()

    def _character(self) -> str:
        if not (character := self._next()):
            raise PatternError("ends inside a class or an escape")
        self._position += 1
        return character

    def _skip(self, text: str) -> bool:
        if is_next := self._text.startswith(text, self._position):
            self._position += len(text)
        return is_next

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._position):
            self._position = found.end()
        return found
