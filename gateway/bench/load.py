"""Sends the requests as streams, and times them."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import httpx
import msgspec

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.prices.tokens import Tokens
from saltgate.gateway import sse
from saltgate.gateway.bench.traffic import Body

_TEXT_FIELDS = "content", "reasoning_content", "reasoning", "tool_calls"


@dataclass(frozen=True)
class Target:
    """The server to load. `url` is the base that the SDKs take, which ends in /v1."""

    url: str
    key: str | None = None
    model: str | None = None
    patience_seconds: float = 600


@dataclass
class RequestResult:
    """One request's times, in seconds from the run's start. With an `error` it counts in no other figure."""

    sent: float
    first_token: float | None = None
    ended: float = 0
    tokens: Tokens | None = None
    cost: Amount | None = None
    currency: str | None = None
    accepted_drafts: int = 0
    error: str | None = None

    @property
    def first_token_ms(self) -> float:
        return ((self.first_token or self.ended) - self.sent) * 1000

    @property
    def per_token_ms(self) -> float | None:
        if not (self.first_token and self.tokens and self.tokens.output > 1):
            return None
        return (self.ended - self.first_token) * 1000 / (self.tokens.output - 1)


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Speculation(msgspec.Struct):
    accepted: int


class _Extras(msgspec.Struct):
    cost: str
    currency: str
    speculation: _Speculation | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    saltgate: _Extras | None = None
    error: Any = None


async def run_load(
    target: Target,
    bodies: Sequence[Body],
    *,
    concurrency: int,
    rate: float | None = None,
    on_done: Callable[[], None] = lambda: None,
) -> list[RequestResult]:
    """Send the requests. With a `rate` they arrive at random, and a wait for a free place is timed too."""
    headers = {"authorization": f"Bearer {target.key}"} if target.key else {}
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=concurrency)
    places, chance = asyncio.Semaphore(concurrency), random.Random(0)
    # A proxy from the environment would be measured too.
    async with httpx.AsyncClient(
        base_url=target.url,
        headers=headers,
        limits=limits,
        timeout=target.patience_seconds,
        verify=httpx.create_ssl_context(),
        trust_env=False,
    ) as client:
        each_has_model = all("model" in body for body in bodies)
        model = target.model or (None if each_has_model else await _first_model(client))
        began = time.perf_counter()

        def clock() -> float:
            return time.perf_counter() - began

        async def send(body: Body, due: float | None) -> RequestResult:
            await asyncio.sleep((due or 0) - clock())
            async with places:
                outcome = RequestResult(clock() if due is None else due)
                named = body | {"model": target.model or body.get("model", model)}
                try:
                    await _stream(client, named, outcome, clock)
                except (httpx.HTTPError, ValueError) as error:
                    outcome.error = str(error) or type(error).__name__
                outcome.ended = clock()
            on_done()
            return outcome

        arrivals: list[float | None] = [None] * len(bodies)
        if rate:
            arrivals = list(accumulate((chance.expovariate(rate) for _ in bodies[1:]), initial=0.0))
        return await asyncio.gather(*map(send, bodies, arrivals))


async def _first_model(client: httpx.AsyncClient) -> str:
    try:
        response = await client.get("/models")
        if response.is_error:
            raise ValueError(_refusal(response))
        return str(response.json()["data"][0]["id"])
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        raise InvalidInputError(f"cannot learn a model from {client.base_url}models: {error}") from None


async def _stream(
    client: httpx.AsyncClient, body: Body, outcome: RequestResult, clock: Callable[[], float]
) -> None:
    path = "/chat/completions" if "messages" in body else "/completions"
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    async with client.stream("POST", path, json=body) as response:
        if not response.is_success:
            await response.aread()
            raise ValueError(_refusal(response))
        async for event in _events(response):
            if event.error:
                raise ValueError(f"the stream ended in an error: {event.error}"[:300])
            if outcome.first_token is None and any(map(_has_text, event.choices or ())):
                outcome.first_token = clock()
            if usage := event.usage:
                cached = (usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens) or 0
                outcome.tokens = Tokens(usage.prompt_tokens - cached, cached, output=usage.completion_tokens)
            if event.saltgate:
                outcome.cost, outcome.currency = Amount(event.saltgate.cost), event.saltgate.currency
                if speculation := event.saltgate.speculation:
                    outcome.accepted_drafts = speculation.accepted
    if outcome.tokens is None:
        raise ValueError("the stream ended without its usage")


async def _events(response: httpx.Response) -> AsyncIterator[_Event]:
    reader = sse.EventReader()
    async for piece in response.aiter_bytes():
        for data in reader.feed(piece):
            if data != sse.DONE:
                yield msgspec.json.decode(data, type=_Event)


def _has_text(choice: _Choice) -> bool:
    return bool(choice.text) or any(map((choice.delta or {}).get, _TEXT_FIELDS))


def _refusal(response: httpx.Response) -> str:
    try:
        words = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        words = " ".join(response.text.split())
    return f"{response.status_code}: {words}"[:300]
