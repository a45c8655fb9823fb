"""All that one tenant can do at once to hold up the others. Each part goes on until it is cancelled."""

import asyncio
import json
import random
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from benchmarks.servers import Endpoint

MIB = 2**20
_CHAT = "/v1/chat/completions"
_STALL_SECONDS = 20
_PAUSE_SECONDS = 10  # at most, after a large body. It mixes the kinds, so that the server works on each


class HostileTenant:
    """`outcomes` counts how each kind of request ended."""

    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint, model: str, context: int) -> None:
        self.outcomes: Counter[tuple[str, object]] = Counter()
        self._session = session
        self._endpoint = endpoint
        self._model = model
        self._context = context

    async def run(self) -> None:
        digits = "".join(random.Random(0).choices("0123456789", k=int(1.9 * MIB)))
        counted, too_long = self._body(digits[:240_000]), self._body(digits)
        fields = {f"p{n}": {"type": "string", "pattern": f"^x{n}\\p{{L}}{{1,200}}$"} for n in range(3000)}
        schema = {"name": "hard", "strict": True, "schema": {"type": "object", "properties": fields}}
        hard = self._body("Hi", response_format={"type": "json_schema", "json_schema": schema})
        stream = self._body(
            "Count.", stream=True, max_tokens=2000, ignore_eos=True, logprobs=True, top_logprobs=20
        )
        nearly_all = self._head("POST", _CHAT, 16 * MIB) + b" " * (16 * MIB - 6)
        parts: list[tuple[int, Callable[[], Awaitable[None]]]] = [
            (1, self._fill_the_context),
            (4, lambda: self._post("hard schema", _CHAT, hard)),
            (8, lambda: self._stall("stalled body", nearly_all)),
            (200, lambda: self._stall("stalled body", self._head("POST", _CHAT, 999))),
            (200, lambda: self._stall("silent connection", b"")),
            (30, lambda: self._post("token count", "/v1/messages/count_tokens", counted)),
            (4, lambda: self._post("prompt past the context", _CHAT, too_long)),
            (2, lambda: self._stall("unread stream", self._head("POST", _CHAT, len(stream)) + stream)),
            (50, lambda: self._stall("unread file", self._head("GET", "/console/static/plotly.min.js", 0))),
            (16, lambda: self._post("quick refusal", _CHAT, b"{}")),
        ]
        async with asyncio.TaskGroup() as group:
            for count, part in parts:
                for _ in range(count):
                    group.create_task(_again_and_again(part))
                await asyncio.sleep(0.2)

    async def _fill_the_context(self) -> None:
        """It is served and paid for. Its tokens are new each time, so none is in the cache."""
        prompt = random.choices(range(1000, 30_000), k=self._context - 1)
        body = json.dumps({"model": self._model, "prompt": prompt, "max_tokens": 1}).encode()
        await self._post("prompt that fills the context", "/v1/completions", body)

    async def _post(self, kind: str, path: str, body: bytes) -> None:
        url, headers = self._endpoint.url + path, {"authorization": f"Bearer {self._endpoint.key}"}
        try:
            async with self._session.post(
                url, data=body, headers=headers, raise_for_status=False
            ) as response:
                await response.read()
                self.outcomes[kind, response.status] += 1
        except aiohttp.ClientError:
            self.outcomes[kind, "dropped"] += 1
        await asyncio.sleep(random.uniform(0, _PAUSE_SECONDS) if len(body) > 1000 else 0)

    async def _stall(self, kind: str, sent: bytes) -> None:
        """Then it neither sends nor reads."""
        loop, address = asyncio.get_running_loop(), urlsplit(self._endpoint.url)
        with socket.socket() as connection:
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            with suppress(ConnectionError):
                await loop.sock_connect(connection, (address.hostname, address.port))
                await loop.sock_sendall(connection, sent)
            self.outcomes[kind, "sent"] += 1
            await asyncio.sleep(random.uniform(0.5, 2) * _STALL_SECONDS)

    def _head(self, method: str, path: str, length: int) -> bytes:
        headers = f"host: saltgate\r\nauthorization: Bearer {self._endpoint.key}\r\ncontent-length: {length}"
        return f"{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode()

    def _body(self, text: str, **more: Any) -> bytes:
        messages = [{"role": "user", "content": text}]
        return json.dumps({"model": self._model, "messages": messages, "max_tokens": 1} | more).encode()


async def _again_and_again(part: Callable[[], Awaitable[None]]) -> None:
    while True:
        await part()
