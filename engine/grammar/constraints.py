"""The rule for a reply that the caller constrains with a schema, a regex, a choice or a grammar."""

import msgspec

from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.grammar import lark
from saltgate.engine.grammar.notation import literal, regex
from saltgate.engine.grammar.parts import Part, SchemaSource
from saltgate.engine.grammar.patterns.nodes import PatternError
from saltgate.engine.grammar.patterns.translator import Translator
from saltgate.engine.grammar.reasons import TOO_COMPLEX
from saltgate.engine.sampling_params import OutputConstraint
from saltgate.engine.text.budget import OverBudgetError

MOST_BYTES = 500_000  # a constraint is not in the prompt, so the context does not bound it


def part_for(constraint: OutputConstraint, translator: Translator, unlike: str = "") -> Part:
    """The rule `answer`. A regex or a choice does not match the terminal that it is to be `unlike`.

    Raises `InvalidRequestError`.
    """
    kind, value, param = constraint.kind, constraint.value, constraint.param
    if len(msgspec.json.encode(value)) > MOST_BYTES:
        raise InvalidRequestError(f"'{param}' may have at most {MOST_BYTES:,} bytes.", param=param)
    if kind == "json":
        return SchemaSource("answer", param, value).part(translator)
    try:
        if kind == "grammar":
            return Part("answer", param, [f"answer: {lark.nested(value)}"])
        if kind == "regex":
            text = " & ".join(map(regex, translator.conjuncts(value, is_anchored=True)))
        else:
            text = " | ".join(map(literal, value))
    except (lark.GrammarError, PatternError, OverBudgetError) as error:
        message = f"'{param}' cannot be enforced: it {str(error) or TOO_COMPLEX}."
        raise InvalidRequestError(message, param=param) from None
    return Part("answer", param, [f"ANSWER: ({text}){unlike and f' & ~({unlike})'}", "answer: ANSWER"])
