"""The engine as a library, in the caller's process."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from engine.config import EngineConfig
from engine.loader import load_engine
from engine.messages import Delta, Event, Finished, Generate, Standing
from engine.sampling.params import SamplingParams
from engine.text.chat import Message

Prompt = str | list[int]

_DEFAULT_SAMPLING = SamplingParams()
_PATIENT = Standing(is_patient=True)


@dataclass(frozen=True)
class Completion:
    """Each of `choices` has `text`, `token_ids`, `logprobs` and `finish_reason`."""

    prompt_token_ids: list[int]
    choices: list[Delta]
    reused_tokens: int
    drafted_tokens: int
    accepted_tokens: int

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

    @property
    def description(self) -> str:
        """The device, weight format, kernels and sizes that were chosen."""
        return self._core.info.description

    def generate(
        self, prompts: Sequence[Prompt], sampling: SamplingParams = _DEFAULT_SAMPLING, *, salt: str = ""
    ) -> list[Completion]:
        """Continue each prompt, all in one batch. Calls share cached prefixes if they share a `salt`."""
        if isinstance(prompts, str) or not all(isinstance(prompt, str | list) for prompt in prompts):
            raise TypeError("generate() takes a list of prompts; put the prompt in a list")
        tokenizer, limit = self._core.tokenizer, self._core.info.max_model_len
        encoded = [tokenizer.encode(one, limit) if isinstance(one, str) else one for one in prompts]
        requests = [
            Generate(str(index), prompt, sampling, salt.encode(), standing=_PATIENT)
            for index, prompt in enumerate(encoded)
        ]
        events: dict[str, list[Event]] = defaultdict(list)
        try:
            for request in requests:
                self._core.add(request)
            while self._core.request_count:
                for event in self._core.step():
                    events[event.request_id].append(event)
        finally:
            for request in requests:
                self._core.abort(request.request_id)
        return [_completion(request, events[request.request_id]) for request in requests]

    def chat(
        self, messages: Sequence[Message], sampling: SamplingParams = _DEFAULT_SAMPLING, *, salt: str = ""
    ) -> Completion:
        """The assistant's next turn, after messages of the form `{"role": ..., "content": ...}`."""
        prompt = self._core.tokenizer.encode_chat(messages, self._core.info.max_model_len)
        return self.generate([prompt], sampling, salt=salt)[0]


def _completion(request: Generate, events: list[Event]) -> Completion:
    end = events[-1]
    assert isinstance(end, Finished)
    choices = [
        Delta.joined([event for event in events if isinstance(event, Delta) and event.choice == index])
        for index in range(request.sampling.n)
    ]
    return Completion(request.prompt, choices, end.reused_tokens, end.drafted_tokens, end.accepted_tokens)
