import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from engine.messages import Event, Generate, ModelInfo, Occupancy
from engine.text.tokenizer import Tokenizer
from gateway.backends.engines import EngineBackend, Steer
from gateway.backends.interface import Rendered
from gateway.backends.link import EngineLink


class EmbeddedBackend(EngineBackend):
    """The engine process on the worker's own machine."""

    def __init__(self, socket_path: Path, tokenizer: Tokenizer, info: ModelInfo) -> None:
        super().__init__(tokenizer)
        self._link = EngineLink(partial(asyncio.open_unix_connection, socket_path), info)

    @property
    def info(self) -> ModelInfo:
        return self._link.info

    @property
    def occupancy(self) -> Occupancy:
        return self._link.occupancy

    @property
    def is_ready(self) -> bool:
        return self._link.is_ready

    async def cached_tokens(self, rendered: Rendered, salt: bytes) -> int:
        return await self._link.cached_tokens(rendered.token_ids, salt)

    def purge(self, epochs: Mapping[str, int]) -> None:
        self._link.purge(epochs)

    async def run(self) -> None:
        await self._link.run()

    def _submit(self, request: Generate, receive: Callable[[Event], None]) -> Steer:
        self._link.generate(request, receive)
        return self._link.send
