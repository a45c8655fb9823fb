"""The choices of a Chat answer."""

from collections.abc import Container
from typing import ClassVar

from saltgate.engine.messages import Candidate, TokenLogprobs
from saltgate.engine.text.chat import Json
from saltgate.engine.text.parts import PartKind, ReplyPart, whole_blocks
from saltgate.gateway.backends.output import Output
from saltgate.gateway.dialects.openai.freeform import InputReader
from saltgate.gateway.dialects.openai.response import finish_reason_of, token_text


class ChatChoices:
    response_object: ClassVar[str] = "chat.completion"
    chunk_object: ClassVar[str] = "chat.completion.chunk"
    texts: ClassVar[tuple[PartKind, ...]] = "text", "reasoning"

    def __init__(self, *, logprobs: bool, custom_tools: Container[str]) -> None:
        self._has_logprobs = logprobs
        self._custom_tools = custom_tools
        self._calls: dict[int, int] = {}  # the index of each choice's last call
        self._inputs: dict[int, InputReader] = {}  # of each choice whose last call is of a custom tool

    def opening(self, index: int) -> Json | None:
        delta = {"role": "assistant", "content": ""}
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def streamed(self, output: Output) -> Json:
        calls: list[Json] = []
        for call in whole_blocks(part for part in output.parts if part.kind == "call"):
            calls += self._end_of_input(output.choice) if call.call_id else []
            calls.append(self._more_of(output.choice, call))
        calls += self._end_of_input(output.choice) if output.finish_reason else []
        return self._choice(output, delta=_texts(output) | ({"tool_calls": calls} if calls else {}))

    def whole(self, output: Output) -> Json:
        calls = [self._whole_call(part) for part in output.parts if part.kind == "call"]
        message: Json = {"role": "assistant", "content": None if calls else "", "refusal": None}
        message |= _texts(output) | ({"tool_calls": calls} if calls else {})
        return self._choice(output, message=message)

    def _whole_call(self, call: ReplyPart) -> Json:
        return _call(call, InputReader.whole(call.text) if call.name in self._custom_tools else None)

    def _more_of(self, choice: int, call: ReplyPart) -> Json:
        if call.call_id:
            self._calls[choice] = self._calls.get(choice, -1) + 1
            if call.name in self._custom_tools:
                self._inputs[choice] = InputReader()
        text = self._inputs[choice].read(call.text) if choice in self._inputs else None
        more = {"function": {"arguments": call.text}} if text is None else {"custom": {"input": text}}
        return {"index": self._calls[choice], **(_call(call, text) if call.call_id else more)}

    def _end_of_input(self, choice: int) -> list[Json]:
        rest = self._inputs.pop(choice).rest() if choice in self._inputs else ""
        return [{"index": self._calls[choice], "custom": {"input": rest}}] if rest else []

    def _choice(self, output: Output, **content: Json) -> Json:
        logprobs = {"content": [_logprobs(token) for token in output.logprobs], "refusal": None}
        return {
            "index": output.choice,
            **content,
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": finish_reason_of(output),
        }


def _texts(output: Output) -> Json:
    texts: Json = {}
    for part in output.parts:
        if part.kind != "call":
            name = "content" if part.kind == "text" else "reasoning_content"
            texts[name] = texts.get(name, "") + part.text
    return texts


def _call(call: ReplyPart, custom_input: str | None) -> Json:
    if custom_input is not None:
        return {"id": call.call_id, "type": "custom", "custom": {"name": call.name, "input": custom_input}}
    return {"id": call.call_id, "type": "function", "function": {"name": call.name, "arguments": call.text}}


def _logprobs(token: TokenLogprobs) -> Json:
    return {**_candidate(token.chosen), "top_logprobs": [_candidate(other) for other in token.top]}


def _candidate(candidate: Candidate) -> Json:
    return {"token": token_text(candidate), "bytes": list(candidate.raw), "logprob": candidate.logprob}
