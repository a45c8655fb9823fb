"""The rules for a reply in Harmony: analysis, then a preamble, and then a call or the final message."""

from saltgate.engine.grammar.notation import literal, regex
from saltgate.engine.text.chat import Chat
from saltgate.engine.text.formats import ReplyLayout
from saltgate.engine.text.harmony import ANALYSIS, AS_JSON, COMMENTARY, END, FINAL, MESSAGE, RECIPIENT, START
from saltgate.engine.text.patterns import escaped, pattern_of

_CHANNEL = pattern_of((COMMENTARY, ANALYSIS))  # the model sometimes calls a function from its analysis


def head_pattern(name: str) -> str:
    """A pattern for the header of a call, with its recipient before the channel or after it."""
    recipient = escaped(RECIPIENT + name)
    return f"(?:{recipient}{_CHANNEL}|{_CHANNEL}{recipient}){pattern_of(AS_JSON)}{escaped(MESSAGE)}"


def reply_rules(chat: Chat, layout: ReplyLayout, answer: str | None) -> list[str]:
    """`start`, given the rule for `calls` and that for an `answer` that has a form."""
    calls = ["calls"] if chat.callable_tools else []
    is_required = chat.tool_choice.mode == "required"
    rules = [
        f"REPLY: ANY & ~(ANY {literal(END)} ANY)",
        f"ended[lazy]: ANY {literal(END)}",
        f"message: ended {literal(START)}",
    ]
    if layout.is_answering:  # a call needs a message of its own
        text = [] if is_required else [answer or "REPLY?"]
        call = [f"message {one}" for one in calls if is_required or not answer]
        return [*rules, f"start: {' | '.join(text + call)}"]
    header = regex(escaped(FINAL) + pattern_of(AS_JSON) + escaped(MESSAGE))
    final = [] if is_required else [f"{header} {answer or 'REPLY?'}"]
    analysis = f"({literal(ANALYSIS + MESSAGE)} message)?" if layout.may_think else ""
    rules.append(f"last: {' | '.join(final + calls)}")
    if answer or is_required:
        return [*rules, f"start: {analysis} last"]
    # The model sometimes gives its whole answer as commentary.
    return [*rules, f"start: {analysis} (last | {literal(COMMENTARY + MESSAGE)} (message last | REPLY?))"]
