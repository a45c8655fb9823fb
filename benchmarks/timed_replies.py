"""Streamed replies, with the time at which each piece of text arrived."""

import json
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import aiohttp

from benchmarks.servers import Endpoint
from saltgate.gateway import sse

STEADY = {"ignore_eos": True, "logit_bias": {"1000": 100}}
"""Fields that force a whole word each time, because a token that is half a character would send no event."""


@dataclass(frozen=True)
class Reply:
    text: str
    arrivals: list[float]  # in seconds from the request
    usage: dict[str, Any]
    cache: dict[str, Any]

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(600), raise_for_status=True)


async def chat(session: aiohttp.ClientSession, endpoint: Endpoint, **body: object) -> Reply:
    body |= {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
    url, headers = f"{endpoint.url}/v1/chat/completions", {"authorization": f"Bearer {endpoint.key}"}
    began, text, arrivals = time.perf_counter(), "", []
    async with session.post(url, json=body, headers=headers) as response:
        reader = sse.EventReader()
        async for received in response.content.iter_any():
            for event in [json.loads(data) for data in reader.feed(received) if data != sse.DONE]:
                if "error" in event:
                    raise SystemExit(f"a reply failed: {event}")
                if event["choices"] and (piece := event["choices"][0]["delta"].get("content")):
                    text += piece
                    arrivals.append(time.perf_counter() - began)
    return Reply(text, arrivals, event["usage"], event["saltgate"]["cache"])
