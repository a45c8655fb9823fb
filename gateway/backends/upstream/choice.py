from collections.abc import Collection

from msgspec.structs import replace

from saltgate.engine.messages import TokenLogprobs
from saltgate.engine.text.detokenizer import Detokenizer
from saltgate.engine.text.parts import PartKind, ReplyPart, whole_blocks
from saltgate.gateway.backends.output import FinishReason, Output
from saltgate.gateway.backends.upstream import wire
from saltgate.gateway.backends.upstream.tool_calls import CallAssembler


class UpstreamChoice:
    """Gathers one choice's events, so that what arrives in one read is passed on as one output.

    It looks for the `own_stops` itself, which are those past the number that the upstream takes.
    """

    def __init__(
        self, index: int, stops: list[str], own_stops: list[str], tool_names: Collection[str]
    ) -> None:
        self.has_news = False  # even with nothing to show, it may have used up tokens
        self.is_reasoning = False  # whether the last event brought reasoning
        self.reasoning_tokens = 0
        self.is_closed = False  # it takes no more
        self._stop_string: str | None = None
        self._has_content = False
        self._index = index
        self._stops = stops
        self._own_stops = Detokenizer(own_stops) if own_stops else None
        self._tool_names = tool_names
        self._parts: list[ReplyPart] = []
        self._after_calls: list[ReplyPart] = []  # held to the end, since they may come amid a call's pieces
        self._calls: CallAssembler | None = None
        self._logprobs: list[TokenLogprobs] = []
        self._logprobs_length = 0

    @property
    def has_own_stop(self) -> bool:
        return bool(self._own_stops and self._own_stops.stopped)

    def add(self, event: wire.ChunkChoice, *, is_echo: bool = False) -> str:
        """Takes an event, and returns the text in it. A whole message after deltas repeats them."""
        content = (
            (None if self._has_content else event.message) or event.delta or wire.ChunkContent(event.text)
        )
        reasoning = content.reasoning_content or content.reasoning or ""
        if not isinstance(text := content.content or content.refusal or "", str):
            reasoning += "".join(_text_of(piece.thinking) for piece in text)
            text = _text_of(text)
        if self.is_closed:
            return reasoning + text
        self.has_news, self.is_reasoning = True, reasoning != ""
        if reasoning:
            self._add_text("reasoning", reasoning)
        if text and self._own_stops:
            self._add_text("text", self._own_stops.push(text.encode(), may_stop=not is_echo))
            self._stop_string, self.is_closed = self._own_stops.stopped, self.has_own_stop
        elif text:
            self._add_text("text", text)
        if content.tool_calls or content.function_call:
            pieces = content.tool_calls or [wire.ChunkToolCall(0, None, content.function_call)]
            text += "".join(map(self._assembler().add, pieces))
        if event.logprobs:
            self._add_logprobs(event.logprobs.by_token())
        if event.finish_reason and (stop := event.stop_reason or event.matched_stop) in self._stops:
            self._stop_string = self._stop_string or stop
        self._has_content = self._has_content or bool(reasoning or text)
        return reasoning + text

    def take(self, reason: FinishReason | None, *, is_at_limit: bool = False) -> Output:
        """What is new. A choice that `is_at_limit` has all the tokens that it was allowed."""
        if reason and self._own_stops and not self._own_stops.stopped:
            self._add_text("text", self._own_stops.flush())
        if self._calls:
            self._parts += self._calls.take(is_last=bool(reason), was_cut=is_at_limit or reason == "length")
            if reason:
                self._parts += [part for part in self._after_calls if not part.text.isspace()]
            if reason == "stop" and not self._stop_string:
                reason = "length" if self._calls.is_cut else "tool_calls"
        self.is_closed |= reason is not None
        parts = whole_blocks(self._parts) if len(self._parts) > 1 else self._parts
        logprobs, self._parts, self._logprobs, self.has_news = self._logprobs, [], [], False
        return Output(self._index, parts, logprobs, reason, self._stop_string, self.reasoning_tokens)

    def _add_text(self, kind: PartKind, text: str) -> None:
        parts = self._after_calls if self._calls else self._parts
        if parts and parts[-1].kind == kind:
            parts[-1] = ReplyPart(kind, parts[-1].text + text)
        elif text:
            parts.append(ReplyPart(kind, text))

    def _assembler(self) -> CallAssembler:
        if self._calls is None:
            self._add_text("text", self._own_stops.flush() if self._own_stops else "")
            self._calls = CallAssembler(self._tool_names)
        return self._calls

    def _add_logprobs(self, tokens: list[TokenLogprobs]) -> None:
        for token in tokens:
            self._logprobs.append(replace(token, text_offset=self._logprobs_length))
            self._logprobs_length += len(token.chosen.raw.decode(errors="replace"))


def _text_of(content: str | list[wire.ContentPiece] | None) -> str:
    return content if isinstance(content, str) else "".join(piece.text or "" for piece in content or ())
