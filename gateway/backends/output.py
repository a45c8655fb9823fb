from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from engine.messages import Delta, TokenLogprobs
from engine.text.parts import Part, whole_blocks
from engine.text.reader import ReplyReader

FinishReason = Literal["stop", "length", "tool_calls", "content_filter", "grammar_failed"]


class Output(Struct, frozen=True):
    """What is new in one choice. `reasoning_tokens` are all of that choice's so far."""

    choice: int
    parts: list[Part]
    logprobs: list[TokenLogprobs] = []
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    reasoning_tokens: int = 0

    @classmethod
    def read(cls, delta: Delta, reader: ReplyReader | None) -> "Output":
        """Without a reader, all is text."""
        reason: FinishReason | None = delta.finish_reason
        if reader is None:
            parts = [Part("text", delta.text)] if delta.text else []
            return cls(delta.choice, parts, delta.logprobs, reason, delta.stop_string)
        parts = reader.read(delta.text, len(delta.token_ids), is_last=bool(reason))
        if reason == "stop" and reader.whole_calls and not reader.is_in_call:
            reason = "tool_calls"
        stop_string = delta.stop_string if reason == "stop" else None
        return cls(delta.choice, parts, delta.logprobs, reason, stop_string, reader.reasoning_tokens)

    @staticmethod
    def joined(outputs: "list[Output]") -> "Output":
        """Successive outputs of one choice, as one."""
        if len(outputs) == 1 and len(outputs[0].parts) <= 1:
            return outputs[0]
        return replace(
            outputs[-1],
            parts=whole_blocks(part for output in outputs for part in output.parts),
            logprobs=[token for output in outputs for token in output.logprobs],
        )

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if part.kind == "text"])
