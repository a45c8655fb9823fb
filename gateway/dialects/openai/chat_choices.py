"""The choices of a Chat answer."""

from typing import ClassVar

from saltgate.engine.messages import Candidate, TokenLogprobs
from saltgate.engine.text.chat import Json
from saltgate.engine.text.parts import ReplyPart, whole_blocks
from saltgate.gateway.backends.output import Output
from saltgate.gateway.dialects.openai.response import finish_reason_of, token_text


class ChatChoices:
    response_object: ClassVar[str] = "chat.completion"
    chunk_object: ClassVar[str] = "chat.completion.chunk"

    def __init__(self, *, logprobs: bool) -> None:
        self._has_logprobs = logprobs
        self._calls: dict[int, int] = {}  # the index of each choice's last call

    def opening(self, index: int) -> Json | None:
        delta = {"role": "assistant", "content": ""}
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def streamed(self, output: Output) -> Json:
        delta = _texts(output)
        for call in whole_blocks(part for part in output.parts if part.kind == "call"):
            index = self._calls[output.choice] = self._calls.get(output.choice, -1) + bool(call.call_id)
            more = _call(call) if call.call_id else {"function": {"arguments": call.text}}
            delta.setdefault("tool_calls", []).append({"index": index, **more})
        return self._choice(output, delta=delta)

    def whole(self, output: Output) -> Json:
        calls = [_call(part) for part in output.parts if part.kind == "call"]
        message: Json = {"role": "assistant", "content": None if calls else "", "refusal": None}
        message |= _texts(output) | ({"tool_calls": calls} if calls else {})
        return self._choice(output, message=message)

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


def _call(call: ReplyPart) -> Json:
    return {"id": call.call_id, "type": "function", "function": {"name": call.name, "arguments": call.text}}


def _logprobs(token: TokenLogprobs) -> Json:
    return {**_candidate(token.chosen), "top_logprobs": [_candidate(other) for other in token.top]}


def _candidate(candidate: Candidate) -> Json:
    return {"token": token_text(candidate), "bytes": list(candidate.raw), "logprob": candidate.logprob}
