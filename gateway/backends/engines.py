"""What one engine of ours and a pool of them have in common: tokens go in, and events come out."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Self

from billing.metering.schemas import Speculation
from billing.tokens import Tokens
from engine import messages
from engine.messages import Allowance, Event, Failed, ModelInfo, Occupancy
from engine.sampling.params import SamplingParams
from engine.text.tokenizer import Tokenizer
from gateway.backends.interface import Conversation, Job, Listener, Prompt, Rendered, Work
from gateway.backends.output import Output
from gateway.backends.tokenizing import count_tokens, naming_the_field_of, tokenize
from gateway.errors import ApiError, invalid, model_failed

Steer = Callable[[messages.Allow | messages.Abort], None]


class _Generation:
    steer: Steer

    def __init__(self, job: Job, listener: Listener) -> None:
        self._id = job.id
        self._prompt_tokens = job.rendered.tokens
        self._listener = listener
        self._produced: Counter[int] = Counter()
        new_reader = job.rendered.new_reader
        self._readers = [new_reader() if new_reader else None for _ in range(job.sampling.n)]

    def allow(self, allowance: Allowance) -> None:
        self.steer(messages.Allow(self._id, allowance))

    def abort(self) -> None:
        self.steer(messages.Abort(self._id))

    def receive(self, event: Event) -> None:
        match event:
            case messages.Delta():
                self._produced[event.choice] += len(event.token_ids)
                output = Output.read(event, self._readers[event.choice])
                self._listener.produced(output, self._produced[event.choice])
            case messages.Started():
                self._listener.started(Tokens(self._prompt_tokens - event.reused_tokens, event.reused_tokens))
            case messages.Finished():
                tokens = Tokens(event.computed_prompt_tokens, event.reused_tokens, output=event.output_tokens)
                speculation = Speculation(event.drafted_tokens, event.accepted_tokens)
                self._listener.ended(Work(tokens, event.aborted, speculation=speculation))
            case messages.Refused():
                message = "The model is too busy to begin this request in time. It costs nothing."
                retry = {"retry-after": str(math.ceil(event.late_seconds))}
                self._listener.ended(ApiError(503, "overloaded", message, headers=retry))
            case Failed():
                self._listener.ended(model_failed(event.message))


class EngineBackend(ABC):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @property
    @abstractmethod
    def info(self) -> ModelInfo: ...

    @property
    @abstractmethod
    def occupancy(self) -> Occupancy: ...

    @property
    @abstractmethod
    def is_ready(self) -> bool: ...

    @abstractmethod
    def purge(self, epochs: Mapping[str, int]) -> None: ...

    @abstractmethod
    def _submit(self, request: messages.Generate, receive: Callable[[Event], None]) -> Steer: ...

    @property
    def keeper(self) -> Self:
        return self

    @property
    def max_model_len(self) -> int:
        return self.info.max_model_len

    def check_available(self) -> None:
        if not self.is_ready:
            raise ApiError(503, "model_unavailable", "The model's engine is not running; try again shortly.")

    async def render(self, prompts: list[Prompt], sampling: SamplingParams) -> list[Rendered]:
        return await asyncio.to_thread(lambda: [self._render(prompt, sampling) for prompt in prompts])

    async def count_tokens(self, prompt: Conversation) -> int:
        return await asyncio.to_thread(count_tokens, prompt, self._tokenizer, self.max_model_len)

    def generate(self, job: Job, listener: Listener) -> _Generation:
        generation = _Generation(job, listener)
        request = messages.Generate(
            job.id,
            job.rendered.token_ids,
            job.sampling,
            job.salt,
            job.allowance,
            job.retention,
            job.grammar,
            job.standing,
        )
        generation.steer = self._submit(request, generation.receive)
        return generation

    def _render(self, prompt: Prompt, sampling: SamplingParams) -> Rendered:
        with naming_the_field_of(prompt):
            rendered = tokenize(prompt, self._tokenizer, self.max_model_len)
            self.info.check(rendered.token_ids, sampling)
        for name in ("ignore_eos", "min_tokens", "stop_token_ids") if rendered.grammars else ():
            if getattr(sampling, name):
                raise invalid(name, f"'{name}' cannot go with tools or a JSON format, which end the reply.")
        return rendered
