"""Mixed traffic for the fault run, and what its clients saw."""

import asyncio
import json
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp

from benchmarks.servers import Endpoint

MODEL = "tiny"


class Usage(NamedTuple):
    uncached: int
    cache_read: int
    output: int
    cost: str


@dataclass
class Seen:
    finished: dict[str, Usage] = field(default_factory=dict)  # by request id
    ids_by_idempotency_key: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    other_endings: Counter[str] = field(default_factory=Counter)


class Client:
    """Streams and not, with `max_tokens` and without. It repeats some, and leaves a tenth of the streams."""

    def __init__(
        self, session: aiohttp.ClientSession, tenants: list[Endpoint], seen: Seen, seed: int
    ) -> None:
        self._session = session
        self._tenants = tenants
        self._seen = seen
        self._random = random.Random(seed)

    async def run(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            tenant, body = self._random.choice(self._tenants), self._body()
            key = f"{self._random.getrandbits(64):x}" if self._random.random() < 0.05 else None
            for _ in range(3 if key else 1):
                try:
                    ending = await self._send(tenant, body, key)
                except (aiohttp.ClientError, TimeoutError):
                    ending = "connection lost"
                if ending:
                    self._seen.other_endings[ending] += 1
                    await asyncio.sleep(0.05)

    def _body(self) -> dict[str, Any]:
        text = "The same opening, to be read from the cache. " * self._random.randint(0, 2)
        body: dict[str, Any] = {
            "model": MODEL,
            "messages": [{"role": "user", "content": f"{text}{self._random.random()}"}],
            "stream": self._random.random() < 0.5,
            "stream_options": {"include_usage": True},
        }
        kind = self._random.random()
        if kind < 0.002:
            return body | {
                "min_tokens": 300,
                "stop": "e",
                "logit_bias": {ord("e"): 100},
            }  # its hold must grow
        if kind < 0.1:
            return body | {"min_tokens": 3, "stop": "e", "logit_bias": {ord("e"): 100}}
        return body | {"max_tokens": self._random.randint(1, 8), "n": 2 if kind > 0.9 else 1}

    async def _send(self, tenant: Endpoint, body: dict[str, Any], key: str | None) -> str | None:
        """How it ended, unless it finished."""
        headers = {"authorization": f"Bearer {tenant.key}"} | ({"idempotency-key": key} if key else {})
        async with self._session.post(
            f"{tenant.url}/v1/chat/completions", json=body, headers=headers
        ) as response:
            if response.status != 200:
                return f"{response.status} {(await response.json())['error']['code']}"
            if body["stream"] and self._random.random() < 0.1:
                response.close()
                return "left by the client"
            text = await response.text()
        if body["stream"]:
            *_, text, done, _ = text.split("\n\n")
            assert done == "data: [DONE]"
        last = json.loads(text.removeprefix("data: "))
        if "error" in last:
            return f"error event {last['error']['code']}"
        usage, cached = last["usage"], last["usage"]["prompt_tokens_details"]["cached_tokens"]
        seen = Usage(
            usage["prompt_tokens"] - cached, cached, usage["completion_tokens"], last["saltgate"]["cost"]
        )
        assert self._seen.finished.setdefault(last["id"], seen) == seen
        if key:
            self._seen.ids_by_idempotency_key[key].add(last["id"])
        return None
