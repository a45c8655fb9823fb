"""Sends an open load to a server's Chat Completions."""

import json
from collections.abc import AsyncIterator, Iterable
from typing import Any

import aiohttp

from benchmarks.open_load import Arrival, Outcome, offer
from benchmarks.servers import Endpoint
from saltgate.gateway import sse


class ReplyError(Exception):
    pass


async def offer_to(endpoint: Endpoint, load: Iterable[Arrival]) -> list[Outcome]:
    """Each request has a new connection, so that all the workers get some. None is sent twice."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    headers = {"authorization": f"Bearer {endpoint.key}"}
    async with aiohttp.ClientSession(endpoint.url, connector=connector, headers=headers) as session:

        async def send(body: dict[str, Any]) -> AsyncIterator[str]:
            async with session.post("/v1/chat/completions", json=body) as response:
                if response.status != 200:
                    raise ReplyError(f"{response.status} {await response.text()}")
                if not body["stream"]:
                    yield (await response.json())["id"]
                    return
                async for event in _events(response):
                    if event["choices"] and _is_output(event["choices"][0]):
                        yield event["id"]

        return await offer(load, send)


def _is_output(choice: dict[str, Any]) -> bool:
    """An event with only the role is not, so a stream that fails after it had not begun."""
    return bool(choice["delta"].get("content") or choice.get("finish_reason"))


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    reader = sse.EventReader()
    async for received in response.content.iter_any():
        for data in reader.feed(received):
            if data == sse.DONE:
                return
            if "error" in (event := json.loads(data)):
                raise ReplyError(event["error"])
            yield event
    raise ReplyError("the stream broke off")
