"""The clients of the fault run. Each keeps to one tenant, so that a closed shard holds up only its own."""

import asyncio
import random
import time
from itertools import count
from threading import Event
from typing import Any, NamedTuple

import msgspec

from benchmarks.faults.connection import BROKEN, Connection, Head
from benchmarks.faults.installation import ENGINE, TOP_UP, UPSTREAM, Installation
from benchmarks.faults.seen import Seen, Tenant, Usage

_BACKOFF_SECONDS = 0.4
_REPLY_SECONDS = 90
_MOST_DOCUMENT_SECONDS = 30
_LEAST_PREPAID_ENGINE_SHARE = 0.05  # only there do holds grow
_ONLY_E = {"stop": "e", "logit_bias": {ord("e"): 100}}


class Load(NamedTuple):
    """The tenants that have no limit to reach share the `clients`, which pause after each request."""

    clients: int
    engine_share: float
    pause_seconds: float = 0
    top_up_seconds: float = 1


class _Request(NamedTuple):
    body: dict[str, Any]
    idempotency_key: str | None = None
    document: int | None = None


class Client:
    """Streams and not, with `max_tokens` and without. It repeats some requests, and leaves some streams."""

    def __init__(self, url: str, tenant: Tenant, seen: Seen, engine_share: float, seed: int) -> None:
        self._connection = Connection(url)
        self._tenant = tenant
        self._seen = seen
        self._engine_share = max(engine_share, _LEAST_PREPAID_ENGINE_SHARE * tenant.is_prepaid)
        self._random = random.Random(seed)
        self._first_reply: tuple[str, Usage] | None = None  # to the request that is being repeated

    async def run(self, pause_seconds: float, stop: Event) -> None:
        phase = self._seen.phase
        while not stop.is_set():
            if phase != self._seen.phase:  # so that a worker which has been replaced gets its share again
                phase = self._seen.phase
                self._connection.close()
            request, self._first_reply = self._next_request(), None
            for _ in range(3 if request.idempotency_key else 1):
                began = time.monotonic()
                if error := await self._attempt(request):
                    self._seen.note_error(self._tenant, error, began)
                    await asyncio.sleep(_BACKOFF_SECONDS * self._random.uniform(0.5, 1.5))
            if pause_seconds and not self._tenant.is_prepaid:
                await asyncio.sleep(pause_seconds * self._random.uniform(0.5, 1.5))
        self._connection.close()

    def _next_request(self) -> _Request:
        chance = self._random.random
        # Repeats are as rare as the engine's requests, and for the same reason: they are dear.
        key = f"{self._random.getrandbits(64):x}" if chance() < self._engine_share / 4 else None
        messages: list[dict[str, Any]] = [{"role": "user", "content": "Say hello."}]
        body: dict[str, Any] = {"model": UPSTREAM, "messages": messages, "max_tokens": 16}
        is_for_engine = chance() < self._engine_share
        if chance() < (0.75 if is_for_engine else 0.05):
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if not is_for_engine:
            return _Request(body, key)
        messages[0]["content"] = "The same opening, to be read from the cache. " * self._random.randint(
            0, 2
        ) + str(chance())
        document = None
        if chance() < 0.5:
            # New documents keep coming, and each is asked about by several clients at once.
            seconds = min(1 / self._engine_share, _MOST_DOCUMENT_SECONDS)
            document = int(time.monotonic() / seconds) - self._random.choice([0, 0, 0, 1, 10])
            messages.insert(
                0, {"role": "system", "content": f"{document:<24}", "cache_control": {"ttl": "1h"}}
            )
        return _Request(body | {"model": ENGINE} | self._length(), key, document)

    def _length(self) -> dict[str, Any]:
        kind = self._random.random()
        if kind < 0.1:
            return _ONLY_E | {
                "max_tokens": None,
                "min_tokens": 300 if kind < 0.002 else 3,
            }  # 300 outgrow a hold
        return {"max_tokens": self._random.randint(1, 8), "n": 2 if kind > 0.9 else 1}

    async def _attempt(self, request: _Request) -> str | None:
        """The error, if there was one."""
        try:
            await self._connection.open()
        except OSError:
            return "connection refused"
        self._seen.sent += 1
        head = None
        try:
            async with asyncio.timeout(_REPLY_SECONDS):
                head = await self._connection.post(
                    "/v1/chat/completions", self._tenant.key, request.body, request.idempotency_key
                )
                if head.status != 200 or not self._leaves(request):
                    return self._take(request, head, await self._connection.body(head))
            self._seen.other_endings["left by the client"] += 1
            error = None
        except BROKEN as broken:
            error = "connection lost"
            if isinstance(broken, TimeoutError):
                self._seen.note_problem(f"{self._tenant.id} waited {_REPLY_SECONDS} s for a reply")
        self._connection.close()
        if head and head.request_id:
            self._seen.note_reply(head.request_id, self._tenant, "cut")
        else:
            self._seen.unanswered[self._tenant.id] += 1
        return error

    def _leaves(self, request: _Request) -> bool:
        return "stream" in request.body and self._random.random() < 0.1

    def _take(self, request: _Request, head: Head, content: bytes) -> str | None:
        if head.status == 200 and "stream" in request.body:
            *_, content, done, _ = content.rsplit(b"\n\n", 3)
            assert done == b"data: [DONE]"
        last = msgspec.json.decode(content.removeprefix(b"data: "))
        if "error" not in last:
            self._note_finished(request, last)
            return None
        if head.request_id:
            self._seen.note_reply(head.request_id, self._tenant, "failed")
        error = f"{'error event' if head.status == 200 else head.status} {last['error']['code']}"
        if head.status == 409 and request.idempotency_key:  # the repeat of one that was left
            self._seen.other_endings[error] += 1
            return None
        return error

    def _note_finished(self, request: _Request, last: dict[str, Any]) -> None:
        counts, details = last["usage"], last["usage"]["prompt_tokens_details"]
        read, written = details["cached_tokens"], details.get("cache_write_tokens", 0)
        uncached = counts["prompt_tokens"] - read - written
        usage = Usage(uncached, read, written, counts["completion_tokens"], last["saltgate"]["cost"])
        if self._first_reply:
            if self._first_reply != (last["id"], usage):
                self._seen.note_problem(
                    f"one idempotency key got {self._first_reply} and {last['id'], usage}"
                )
            return
        self._first_reply = last["id"], usage
        self._seen.note_reply(last["id"], self._tenant, "finished", usage)
        if request.body["model"] == UPSTREAM:
            self._seen.shards[self._tenant.shard].note_served()
        elif request.document is not None:
            self._seen.writes[self._tenant.id, request.document] += bool(written)
            self._seen.leased_reads += not written


async def send_traffic(site: Installation, seen: Seen, load: Load, stop: Event) -> None:
    busy = sum(not tenant.own_refusal for tenant in site.tenants)
    seeds = count()
    async with asyncio.TaskGroup() as tasks:
        for tenant in site.tenants:
            for _ in range(3 if tenant.own_refusal else load.clients // busy):
                client = Client(site.gateway.url, tenant, seen, load.engine_share, next(seeds))
                tasks.create_task(client.run(load.pause_seconds, stop))
        tasks.create_task(_keep_topping_up(site, load.top_up_seconds, stop))


async def _keep_topping_up(site: Installation, seconds: float, stop: Event) -> None:
    connection, tenants = Connection(site.gateway.url), site.prepaid
    for number in count():
        if stop.is_set():
            break
        path = f"/admin/v1/tenants/{tenants[number % len(tenants)].id}/credits"
        credit = {"amount": TOP_UP, "reference": str(number)}
        try:
            await connection.open()
            await connection.body(await connection.post(path, site.gateway.admin_key, credit))
        except BROKEN:
            connection.close()
        await asyncio.sleep(seconds / len(tenants))
    connection.close()
