"""The engine as a library, in the caller's process."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from engine.config import EngineConfig
from engine.loader import load_engine
from engine.messages import Delta, Event, FinishReason, Generate, Started, TokenLogprobs
from engine.sampling.params import SamplingParams
from engine.text.template import Message

Prompt = str | list[int]

_DEFAULT_SAMPLING = SamplingParams()


@dataclass
class Reply:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None


@dataclass
class Completion:
    prompt_token_ids: list[int]
    choices: list[Reply]
    reused_tokens: int = 0

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


class LLM:
    """A loaded model, for one thread at a time.

    `model` is a hub id or a folder. `settings` are the engine's settings as `saltgate serve` has them,
    with underscores: `LLM(model, dtype="float32", max_num_seqs=8)`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._core = load_engine(EngineConfig(model=os.fspath(model), **settings))
        self._request_numbers = count()

    @property
    def description(self) -> str:
        """The device, weight format, kernels and sizes that were chosen."""
        return self._core.info.description

    def generate(
        self, prompts: Sequence[Prompt], sampling: SamplingParams = _DEFAULT_SAMPLING, *, salt: str = ""
    ) -> list[Completion]:
        """Continue each prompt, all in one batch. Calls share cached prefixes if they share a `salt`."""
        if isinstance(prompts, str):
            raise TypeError("generate() takes a list of prompts; put the prompt in a list")
        tokenizer, limit = self._core.tokenizer, self._core.info.max_model_len
        encoded = [tokenizer.encode(one, limit) if isinstance(one, str) else one for one in prompts]
        completions = {
            str(next(self._request_numbers)): Completion(prompt, [Reply() for _ in range(sampling.n)])
            for prompt in encoded
        }
        requests = [
            Generate(request_id, completion.prompt_token_ids, sampling, salt.encode())
            for request_id, completion in completions.items()
        ]
        try:
            for request in requests:
                self._core.add(request)
            while self._core.request_count:
                for event in self._core.step():
                    _record(completions[event.request_id], event)
        finally:
            for request in requests:
                self._core.abort(request.request_id)
        return list(completions.values())

    def chat(
        self, messages: Sequence[Message], sampling: SamplingParams = _DEFAULT_SAMPLING, *, salt: str = ""
    ) -> Completion:
        """The assistant's next turn, after messages of the form `{"role": ..., "content": ...}`."""
        prompt = self._core.tokenizer.encode_chat(messages, self._core.info.max_model_len)
        return self.generate([prompt], sampling, salt=salt)[0]


def _record(completion: Completion, event: Event) -> None:
    if isinstance(event, Started):
        completion.reused_tokens = event.reused_tokens
    elif isinstance(event, Delta):
        reply = completion.choices[event.choice]
        reply.text += event.text
        reply.token_ids += event.token_ids
        reply.logprobs += event.logprobs
        reply.finish_reason = event.finish_reason
