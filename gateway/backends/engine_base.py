"""What our own engine is as a backend, whichever kind of model it runs."""

import time
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from saltgate.billing.models.listing import Precision
from saltgate.engine import messages
from saltgate.engine.messages import Event, ModelKind
from saltgate.engine.text.chat_images import PromptImages
from saltgate.engine.vision.tiles import PromptTile
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.interface import CacheRetention
from saltgate.gateway.backends.link import EngineLoad, Receive

_CONNECTING_SECONDS = 5  # an engine has loaded before a worker hears of it

_PRECISIONS: dict[str, Precision] = {"int4": "int4", "int8": "int8", "fp8": "fp8"}
_PRECISIONS |= {"block-fp8": "fp8", "mxfp4": "mxfp4"}
_PRECISIONS |= {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}


class EngineClient(CacheRetention, Protocol):
    """A worker's way to an engine: `EngineLink` to one process, or `ReplicaPool` to several as if to one."""

    @property
    def is_ready(self) -> bool: ...

    def loads(self) -> list[EngineLoad]: ...
    async def cached_tokens(self, prompt: Sequence[int], salt: bytes, tiles: list[PromptTile]) -> int: ...
    async def generate(
        self, request: messages.Generate, control: JobControl, receive: Receive, images: PromptImages
    ) -> Event: ...
    def encode(self, request: messages.Encode, control: JobControl) -> AsyncIterator[Event]: ...
    async def run(self) -> None: ...


class EngineBase:
    passed_fields = ()
    problem = "its engine is not running"

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._starting_until = time.monotonic() + _CONNECTING_SECONDS

    @property
    def client(self) -> EngineClient:
        return self._engine

    @property
    def kind(self) -> ModelKind:
        return self._engine.info.kind

    @property
    def is_ready(self) -> bool:
        return self._engine.is_ready

    @property
    def is_starting(self) -> bool:
        if self.is_ready:
            self._starting_until = 0
        return time.monotonic() < self._starting_until

    @property
    def takes_jobs(self) -> bool:
        return self.is_ready

    @property
    def max_model_len(self) -> int:
        return self._engine.info.max_model_len

    @property
    def precision(self) -> Precision | None:
        return _PRECISIONS.get(self._engine.info.weight_format)

    @property
    def description(self) -> str:
        return self._engine.info.description

    async def run(self) -> None:
        await self._engine.run()

    async def responds(self) -> bool:
        return self.is_ready

    async def answers(self) -> bool:
        return self.is_ready
