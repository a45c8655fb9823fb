"""The engine as a library, in the caller's process."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from saltgate.engine.config import EngineConfig
from saltgate.engine.core.loop import EngineCore
from saltgate.engine.distributed.leader import start_ranks
from saltgate.engine.errors import ModelError
from saltgate.engine.loading.loader import assemble
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.messages import Delta, Event, Failed, Finished, Generate, SchedulingParams
from saltgate.engine.sampling_params import SamplingParams
from saltgate.engine.text.chat import Message

TextOrTokens = str | list[int]

_DEFAULT_SAMPLING = SamplingParams()
_NEVER_REFUSED = SchedulingParams(may_wait=True)


def load_engine(config: EngineConfig, on_rank_lost: Callable[[], object] | None = None) -> EngineCore:
    """Put an engine together, or raise `ModelError`."""
    if config.tensor_parallel_size > 1:
        with start_ranks(config, on_rank_lost) as source:
            return assemble(config, source)
    return assemble(config, ModelSource(config))


@dataclass(frozen=True)
class Completion:
    """The result for one prompt. Each of `choices` has `text`, `token_ids`, `logprobs`, `finish_reason`."""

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
        self, prompts: Sequence[TextOrTokens], sampling: SamplingParams = _DEFAULT_SAMPLING, *, salt: str = ""
    ) -> list[Completion]:
        """Continue each prompt, all in one batch. Calls share cached prefixes if they share a `salt`."""
        if isinstance(prompts, str) or not all(isinstance(prompt, str | list) for prompt in prompts):
            raise TypeError("generate() takes a list of prompts; put the prompt in a list")
        tokenizer, limit = self._core.tokenizer, self._core.info.max_model_len
        encoded = [tokenizer.encode(one, limit) if isinstance(one, str) else one for one in prompts]
        return self._run(encoded, sampling, salt, opens_turn=False)

    def chat(
        self, messages: Sequence[Message], sampling: SamplingParams = _DEFAULT_SAMPLING, *, salt: str = ""
    ) -> Completion:
        """The assistant's next turn, after messages of the form `{"role": ..., "content": ...}`."""
        prompt = self._core.tokenizer.encode_chat(messages, self._core.info.max_model_len)
        return self._run([prompt], sampling, salt, opens_turn=True)[0]

    def _run(
        self, prompts: list[list[int]], sampling: SamplingParams, salt: str, *, opens_turn: bool
    ) -> list[Completion]:
        requests = [
            Generate(
                str(index), prompt, sampling, salt.encode(), scheduling=_NEVER_REFUSED, opens_turn=opens_turn
            )
            for index, prompt in enumerate(prompts)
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


def _completion(request: Generate, events: list[Event]) -> Completion:
    end = events[-1]
    if isinstance(end, Failed):
        raise ModelError(end.message)
    assert isinstance(end, Finished)
    choices = [
        Delta.joined([event for event in events if isinstance(event, Delta) and event.choice == index])
        for index in range(request.sampling.n)
    ]
    return Completion(request.prompt, choices, end.reused_tokens, end.drafted_tokens, end.accepted_tokens)
