"""Our own engine as a backend, when its model embeds or reranks."""

import asyncio
import secrets
from collections.abc import Sequence
from functools import partial
from typing import cast

from saltgate.engine import messages
from saltgate.engine.pooling.tokenizer import InputTokenizer
from saltgate.engine.sampling_params import SamplingParams
from saltgate.engine.text.segments import Memory
from saltgate.gateway.backends.capabilities import Capabilities
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.engine_base import EngineBase, EngineClient
from saltgate.gateway.backends.input_tokens import tokenize_inputs
from saltgate.gateway.backends.interface import (
    SAMPLE_TEXT,
    BackendUsage,
    Emit,
    Job,
    JobOutput,
    JobStarted,
    Rendered,
)
from saltgate.gateway.backends.output import Output
from saltgate.gateway.encoding import Encoding, Input, check_dimensions, check_token_ids, wrong_route
from saltgate.gateway.errors import model_failed
from saltgate.gateway.fairness import requester
from saltgate.gateway.jobs import running
from saltgate.gateway.prompts import Conversation, Prompt

_RETRY_SECONDS = 0.05


class EncoderBackend(EngineBase):
    retention = None  # it caches nothing

    def __init__(self, engine: EngineClient, tokenizer: InputTokenizer) -> None:
        super().__init__(engine)
        self.encoder = self
        self.sample = b""
        self._tokenizer = tokenizer

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities.of_an_encoder(self.precision)

    @property
    def dimensions(self) -> int | None:
        return self._engine.info.dimensions if self.kind == "embedding" else None

    async def run(self) -> None:
        async with running([self._take_sample]):
            await self._engine.run()

    async def render_inputs(self, inputs: Sequence[Input], encoding: Encoding) -> Rendered:
        if encoding.kind != self.kind:
            raise wrong_route("This model", self.kind)
        check_dimensions(encoding, self.dimensions)
        check_token_ids(inputs, encoding, *self._tokenizer.frame)
        return await requester.current().in_thread(
            partial(tokenize_inputs, inputs, encoding, self._tokenizer, self.max_model_len)
        )

    async def render(self, prompts: list[Prompt], sampling: SamplingParams, memory: Memory) -> list[Rendered]:
        raise wrong_route("This model", self.kind)

    async def count_tokens(self, prompt: Conversation, memory: Memory) -> int:
        raise wrong_route("This model", self.kind)

    async def cached_tokens(self, rendered: Rendered, salt: bytes) -> int:
        return 0

    async def execute(self, job: Job, emit: Emit) -> None:
        """A job that is left is billed for the inputs that were done."""
        asked, values = job.rendered.inputs, list[bytes]()
        inputs = cast(list[list[int]], asked.inputs)
        request = messages.Encode(
            job.id, inputs, asked.second_starts, asked.encoding.dimensions, job.scheduling
        )
        async for event in self._engine.encode(request, job.control):
            match event:
                case messages.Encoded():
                    if not values:
                        emit(JobStarted(0, computed_seconds=event.computed_seconds))
                    values.append(event.values)
                case messages.Finished():
                    if not event.aborted:
                        emit(JobOutput(Output(0, [], finish_reason="stop", values=b"".join(values)), 0))
                    emit(BackendUsage(event.computed_prompt_tokens, aborted=event.aborted))
                case messages.Failed():
                    raise model_failed(event.message)

    async def _take_sample(self) -> None:
        """Its id is random, because every worker asks the same engine."""
        while self.kind == "embedding" and not self.sample:
            if self.is_ready:
                inputs = self._tokenizer.texts([SAMPLE_TEXT], self.max_model_len, truncate=True)
                request = messages.Encode(f"sample/{secrets.token_hex(8)}", inputs)
                events = self._engine.encode(request, JobControl(messages.Allowance(0, final=True)))
                self.sample = b"".join(
                    [one.values async for one in events if isinstance(one, messages.Encoded)]
                )
            await asyncio.sleep(_RETRY_SECONDS)
