"""The output of every backend, as the dialects read it."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from saltgate.engine.messages import Delta, TokenLogprobs
from saltgate.engine.text.parts import ReplyPart, whole_blocks
from saltgate.engine.text.reader import ReplyReader

FinishReason = Literal["stop", "length", "tool_calls", "content_filter", "grammar_failed"]


class Output(Struct, frozen=True, gc=False):
    """What is new in one choice. `reasoning_tokens` are all of that choice's so far.

    An encoder has one output, whose `values` are the results of all inputs, in little-endian float32.
    """

    choice: int
    parts: list[ReplyPart]
    logprobs: list[TokenLogprobs] = []
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    reasoning_tokens: int = 0
    values: bytes = b""

    @classmethod
    def read(cls, choice: int, delta: Delta, reader: ReplyReader | None) -> "Output":
        """An engine's delta, split into parts by `reader`. Without a reader, all of it is text."""
        reason: FinishReason | None = delta.finish_reason
        if reader is None:
            parts = [ReplyPart("text", delta.text)] if delta.text else []
            return cls(choice, parts, delta.logprobs, reason, delta.stop_string)
        parts = reader.read(delta.text, len(delta.token_ids), is_last=reason is not None)
        if reason == "stop" and reader.whole_calls and not reader.is_in_call:
            reason = "tool_calls"
        stop_string = delta.stop_string if reason == "stop" else None
        return cls(choice, parts, delta.logprobs, reason, stop_string, reader.reasoning_tokens)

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
