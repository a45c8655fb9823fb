"""What the dialect tests' server offers beside the random model."""

from tests.support.dialects import Tool
from tests.support.server import MODEL

RECITER, UPSTREAM = "test/reciter:1", "remote"
MODELS = (MODEL, RECITER, UPSTREAM)
ALIAS, UPSTREAM_ALIAS = "us.team/fast-v1.2:0", "big"
RECITED_FAMILIES = ("mistral-7b", "mistral-small", "qwen3.5")
HARMONY = "gpt-oss"
SERVED = [MODEL, RECITER, *RECITED_FAMILIES, HARMONY, UPSTREAM]

SCRIPT = [
    "<think>",
    "\nTwo cities.\n",
    "</think>",
    "\n\nLet me look.\n",
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Par',
    'is"}}\n</tool_call>\n<tool_call>\n{"name": "weather", "arguments": {"ci',
    'ty": "Zürich"}}\n</tool_call>',
]
HARMONY_CONTROL = ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>")
HARMONY_SCRIPT = [
    *("<|channel|>", "analysis", "<|message|>", "One city.", "<|end|>", "<|start|>", "assistant"),
    "<|channel|>commentary<|message|>Let me look.<|end|><|start|>assistant",
    *("<|channel|>commentary to=functions.weather ", "<|constrain|>", "json", '<|message|>{"city": "Oslo"}'),
]
RECITED = ("Two cities.", "Let me look.", [("weather", {"city": "Paris"}), ("weather", {"city": "Zürich"})])
WEATHER = Tool(
    "weather", {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
)
