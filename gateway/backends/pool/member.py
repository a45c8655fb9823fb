import asyncio
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal

from billing.pools.schemas import Replica
from engine.distributed import handshake
from engine.messages import Endpoint, ModelInfo
from gateway.backends.link import EngineLink, Streams
from gateway.jobs import start_all

Condition = Literal["ready", "draining", "down"]

PATIENCE_SECONDS = 60  # a step of a large model on a CPU can take a good part of that

_CONNECT_SECONDS = 2


class Member:
    """A replica as one worker sees it."""

    def __init__(
        self, replica: Replica, endpoint: Endpoint, key: bytes, info: ModelInfo, epochs: Mapping[str, int]
    ) -> None:
        self.replica = replica
        self.endpoint = endpoint
        self.link = EngineLink(partial(_connect, endpoint, key), info, PATIENCE_SECONDS)
        self.link.purge(epochs)
        [self.connection] = start_all([self.link.run])

    @property
    def condition(self) -> Condition:
        if not self.link.is_ready:
            return "down"
        return "ready" if self.replica.takes_requests else "draining"


async def _connect(endpoint: Endpoint, key: bytes) -> Streams:
    """On a thread of its own, so that machines which are gone cannot keep prompts from being tokenized."""
    thread = ThreadPoolExecutor(1)
    calling = thread.submit(handshake.call, endpoint, key, time.monotonic() + _CONNECT_SECONDS)
    thread.shutdown(wait=False)
    return await asyncio.open_connection(sock=await asyncio.wrap_future(calling))
