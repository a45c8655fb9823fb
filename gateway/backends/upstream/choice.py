from saltgate.engine.messages import TokenLogprobs
from saltgate.engine.text.parts import ReplyPart, whole_blocks
from saltgate.gateway.backends.output import FinishReason, Output
from saltgate.gateway.backends.upstream import wire


class UpstreamChoice:
    """Gathers one choice's events, so that what arrives in one read is passed on as one output."""

    def __init__(self, index: int, stops: list[str]) -> None:
        self.has_news = False  # even with nothing to show, it may have used up tokens
        self.is_reasoning = False  # whether the last event brought reasoning
        self.reasoning_tokens = 0
        self._index = index
        self._stops = stops
        self._parts: list[ReplyPart] = []
        self._logprobs: list[TokenLogprobs] = []
        self._stop_string: str | None = None
        self._open_call: wire.ChunkToolCall | None = None
        self._has_calls = False

    def add(self, event: wire.ChunkChoice) -> str:
        """Takes in an event, and returns all the text that it brought."""
        self.has_news = True
        content = event.delta or event.message or wire.ChunkContent(event.text)
        reasoning, text = content.reasoning_content or content.reasoning or "", content.content or ""
        self.is_reasoning = reasoning != ""
        if reasoning:
            self._parts.append(ReplyPart("reasoning", reasoning))
        if text and not (self._open_call and text.isspace()):  # servers let the space between calls through
            self._parts.append(ReplyPart("text", text))
            self._open_call = None
        for call in content.tool_calls or ():
            text += self._add_call(call)
        if event.logprobs:
            self._logprobs += event.logprobs.by_token()
        if event.finish_reason and (stop := event.stop_reason or event.matched_stop) in self._stops:
            self._stop_string = stop
        return reasoning + text

    def take(self, reason: FinishReason | None) -> Output:
        parts = whole_blocks(self._parts) if len(self._parts) > 1 else self._parts
        logprobs, self._parts, self._logprobs, self.has_news = self._logprobs, [], [], False
        if reason == "stop" and self._has_calls and not self._stop_string:
            reason = "tool_calls"
        return Output(self._index, parts, logprobs, reason, self._stop_string, self.reasoning_tokens)

    def _add_call(self, call: wire.ChunkToolCall) -> str:
        """Some servers repeat the name with each piece, and some give every call the index 0, or none."""
        function, current = call.function or wire.ChunkFunction(), self._open_call
        is_current = (
            current and call.index in (None, current.index) and (not call.id or call.id == current.id)
        )
        if function.name and not (is_current and (call.id or call.index is not None)):
            self._parts.append(ReplyPart.new_call(function.name))
            self._open_call, self._has_calls = call, True
        elif function.arguments and not (current and call.index in (None, current.index)):
            raise wire.UpstreamError("it sent arguments for a tool call that is not open")
        if function.arguments:
            self._parts.append(ReplyPart("call", function.arguments))
        return (function.name or "") + (function.arguments or "")
