"""Terminals for a string that is written as it is, with no escapes, up to a marker."""

from saltgate.engine.grammar.notation import literal, regex
from saltgate.engine.text.cases import Case
from saltgate.engine.text.patterns import escaped


def text_before(marker: str) -> str:
    """Any text without `marker`, whose first character must not come again in it.

    With `~`, this would exhaust the lexer beside a long `maxLength`.
    """
    first, rest = escaped(marker[0]), marker[1:]
    run = f"[^{first}]*"
    after = "|".join(f"{escaped(rest[:n])}(?:[^{escaped(rest[n])}{first}]{run})?" for n in range(len(rest)))
    return regex(f"{run}(?:{first}(?:{after}))*")


def valid_strings(case: Case) -> list[str]:
    """Terminals that a valid string matches, each in full."""
    terminals = []
    for node in case.nodes:
        if "const" in node:
            terminals.append(literal(node["const"]))
        if "enum" in node:
            terminals.append(f"({' | '.join(literal(one) for one in node['enum'] if isinstance(one, str))})")
        if "minLength" in node or "maxLength" in node:
            terminals.append(regex(f"(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})"))
        if "pattern" in node:
            terminals.append(matching(node["pattern"]))
    return terminals


def matching(pattern: str) -> str:
    """A terminal for a rewritten pattern, which has an anchor at each end and no other."""
    return regex(pattern[1:-1])


def all_but(terminals: list[str], excluded: list[str]) -> str:
    return " & ".join([*terminals, f"~({' | '.join(excluded)})"] if excluded else terminals)
