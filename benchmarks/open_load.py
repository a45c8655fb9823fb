"""Seeded requests that arrive at a rate, however slow the replies are.

It needs only the standard library, so that it also runs in a peer's environment.
"""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

_PATIENCE_SECONDS = 60


class Arrival(NamedTuple):
    at: float  # in seconds from the start
    body: dict[str, Any]


@dataclass
class Outcome:
    """A request's end. It `has_begun` if its client saw any of the reply, whose id is then `reply_id`."""

    at: float
    seconds: float = 0
    has_begun: bool = False
    reply_id: str = ""
    error: str = ""


Send = Callable[[dict[str, Any]], AsyncIterator[str]]
"""Sends a chat request, and yields the reply's id with each piece of text. It raises if the request fails."""


def arrivals(model: str, per_second: float, seed: int = 0) -> Iterator[Arrival]:
    """An endless Poisson process of short chats, each with a prompt of its own. Half of them stream."""
    chance, at = random.Random(seed), 0.0
    for number in count():
        at += chance.expovariate(per_second)
        messages = [{"role": "user", "content": f"Question {number}: {chance.getrandbits(64):x}"}]
        body = {"model": model, "messages": messages, "max_tokens": chance.randint(8, 24)}
        yield Arrival(at, body | {"stream": chance.random() < 0.5})


async def offer(load: Iterable[Arrival], send: Send) -> list[Outcome]:
    """Each is timed from when it was due, so a client that falls behind hides no delay."""
    start = time.monotonic()

    async def follow(arrival: Arrival) -> Outcome:
        outcome = Outcome(arrival.at)
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                async for reply_id in send(arrival.body):
                    outcome.has_begun, outcome.reply_id = True, reply_id
        except Exception as error:  # noqa: BLE001 - any is a failure to count
            outcome.error = f"{type(error).__name__}: {error}"[:200]
        outcome.seconds = time.monotonic() - start - arrival.at
        return outcome

    tasks = []
    for arrival in load:
        await asyncio.sleep(start + arrival.at - time.monotonic())
        tasks.append(asyncio.create_task(follow(arrival)))
    return await asyncio.gather(*tasks)


def percentile(outcomes: Iterable[Outcome], percent: int) -> float:
    """Of the seconds that they took, by nearest rank."""
    times = sorted(one.seconds for one in outcomes)
    return times[math.ceil(len(times) * percent / 100) - 1]
