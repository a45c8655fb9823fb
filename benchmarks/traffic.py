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
    cache_write: dict[str, int]
    output: int
    cost: str


@dataclass
class Seen:
    finished: dict[str, Usage] = field(default_factory=dict)  # by request id
    ids_by_idempotency_key: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    leased_reads: int = 0
    writes: Counter[tuple[str, str]] = field(default_factory=Counter)  # by API key and document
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
        if self._random.random() < 0.25:
            # New documents keep coming, and each is asked about by several clients at once.
            number = len(self._seen.finished) // 100 - self._random.choice([0, 0, 0, 1, 20])
            document = {"role": "system", "content": f"{number:<24}", "cache_control": {"ttl": "1h"}}
            body["messages"].insert(0, document)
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
        self._note(tenant, body, last)
        if key:
            self._seen.ids_by_idempotency_key[key].add(last["id"])
        return None

    def _note(self, tenant: Endpoint, body: dict[str, Any], last: dict[str, Any]) -> None:
        usage, written = last["usage"], last["saltgate"]["cache"]["written_tokens"]
        read = usage["prompt_tokens_details"]["cached_tokens"]
        uncached = usage["prompt_tokens"] - read - usage["prompt_tokens_details"]["cache_write_tokens"]
        seen = Usage(uncached, read, written, usage["completion_tokens"], last["saltgate"]["cost"])
        if last["id"] not in self._seen.finished and "cache_control" in body["messages"][0]:
            self._seen.writes[tenant.key, body["messages"][0]["content"]] += bool(written)
            self._seen.leased_reads += not written
        assert self._seen.finished.setdefault(last["id"], seen) == seen
