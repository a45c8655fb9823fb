"""Checks a grammar that a caller wrote, in Lark or GBNF, so that it can be nested in ours."""

import json
import re

from llguidance.gbnf_to_lark import gbnf_to_lark

MOST_GBNF_RULES = 500
LONGEST_GBNF = 32_768  # the converter's time grows with the product of the two

_GBNF_RULE = re.compile(r"^[ \t]*+[\w-]++[ \t]*+::=", re.MULTILINE)
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|.)")
_TOKEN = re.compile(
    r"""(?P<skipped>(?:\#|//)[^\n]*+|%llguidance[ \t]*+\{\s*+\})
    |(?P<json>%(?:json|regex)\s*+)
    |(?P<options>\][ \t]*+:)
    |"(?:\\.|[^"\\\n])*+"|/(?:\\.|[^/\\])++/|%(?:ignore|import|if)\b|[^"/%<@\#\]{}]++|[\]{}]""",
    re.VERBOSE,
)
_UNSUPPORTED = {
    "<": "special tokens are not supported",
    "@": "references to other grammars are not supported",
    "%": "the only directives are %ignore, %import, %json, %regex and %if",
    '"': "a string is not closed",
    "/": "a regular expression is not closed",
}


class GrammarError(Exception):
    """A grammar cannot be used. The message is a predicate, such as "is not valid GBNF"."""


def nested(grammar: str) -> str:
    """An expression for `grammar`, on the same lines, in a scope of its own. Raises `GrammarError`."""
    return f"%lark {{ {_checked(_from_gbnf(grammar) if _GBNF_RULE.search(grammar) else grammar)}\n}}"


def _from_gbnf(grammar: str) -> str:
    if len(grammar) > LONGEST_GBNF or grammar.count("::=") > MOST_GBNF_RULES:
        raise GrammarError(
            f"has more than {MOST_GBNF_RULES} rules or {LONGEST_GBNF:,} characters; write it in Lark"
        )
    try:
        return gbnf_to_lark(_GBNF_ESCAPE.sub(_without_unicode_escape, grammar))
    except RecursionError:
        raise GrammarError("is nested too deeply") from None
    except Exception as error:  # the only type that the converter raises for some mistakes
        raise GrammarError(f"is not valid GBNF: {str(error)[:200]}") from error


def _without_unicode_escape(escape: re.Match[str]) -> str:
    """The converter drops the leading zeros of these escapes, and Lark then refuses them."""
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    return f"\\x{code:02x}" if (code := int(digits, 16)) < 0x80 else chr(code)


def _checked(lark: str) -> str:
    """`lark` without comments. A stray brace would end its scope, and a lazy rule could forge a call."""
    pieces, position, depth = [], 0, 0

    def mistake(problem: str) -> GrammarError:
        line = lark.count("\n", 0, position) + 1
        return GrammarError(f"has a mistake in line {line}: {problem}")

    while position < len(lark):
        if not (token := _TOKEN.match(lark, position)):
            raise mistake(_UNSUPPORTED[lark[position]])
        end = token.end()
        if token["options"]:
            raise mistake("a rule's options, such as [lazy] or [stop=...], are not supported")
        if token["json"]:
            try:
                end = json.JSONDecoder().raw_decode(lark, end)[1]
            except (ValueError, RecursionError):
                raise mistake(f"{token[0].strip()} must be followed by JSON") from None
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth < 0:
            raise mistake("this '}' closes nothing")
        pieces.append(" " if token["skipped"] else lark[position:end])
        position = end
    if depth:
        raise mistake("a '{' is not closed")
    return "".join(pieces)
