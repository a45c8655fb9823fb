"""Harmony, the format of gpt-oss. A reply is a series of messages, each with a header that names its channel.

The prompt ends where the first header begins. The last message ends in `<|return|>` or `<|call|>`, which are
end tokens.
"""

from saltgate.engine.text.layout import CallFormat, ReasoningFormat

CHANNEL, MESSAGE, END, START = "<|channel|>", "<|message|>", "<|end|>", "<|start|>assistant"
RECIPIENT = " to=functions."

ANALYSIS, COMMENTARY, FINAL = (CHANNEL + name for name in ("analysis", "commentary", "final"))
AS_JSON = (" json", " <|constrain|>json", "<|constrain|>json", "")

REASONING = ReasoningFormat(ANALYSIS + MESSAGE, END + START, FINAL + MESSAGE, ("low", "medium", "high"))

# A template names the recipient before the channel, and the model mostly after it.
CALLS = CallFormat(
    "",
    (RECIPIENT,),
    tuple(COMMENTARY + kind + MESSAGE for kind in AS_JSON),
    ("",),
    None,
    around_text=(COMMENTARY + MESSAGE, END + START),
)
