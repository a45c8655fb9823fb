"""Seeded conversations of several turns, and how much of their prompts was reused."""

import asyncio
import random
from itertools import cycle

import aiohttp

from benchmarks.first_tokens import words
from benchmarks.servers import Endpoint
from benchmarks.timed_replies import Reply, chat, new_session


class Conversations:
    """Each tenant has one system prompt. Every request goes through a gateway that is chosen at random."""

    def __init__(self, tenants: list[list[Endpoint]], models: list[str], at_once: int) -> None:
        self.replies: list[Reply] = []
        self._tenants = tenants
        self._models = cycle(models)
        self._places = asyncio.Semaphore(at_once)

    async def run(self, count: int) -> None:
        async with new_session() as session:
            await asyncio.gather(*(self._converse(session, seed) for seed in range(count)))

    def hit_rate(self) -> float:
        """By what the backends reused, which a lease's bill would not show."""
        prompts = sum(one.usage["prompt_tokens"] for one in self.replies)
        return float(sum(one.cache["reused_tokens"] for one in self.replies) / prompts)

    async def _converse(self, session: aiohttp.ClientSession, seed: int) -> None:
        chance, tenant = random.Random(seed), seed % len(self._tenants)
        messages = [{"role": "system", "content": words(random.Random(-tenant - 1), 128)}]
        async with self._places:
            for _ in range(chance.randint(3, 8)):
                messages.append({"role": "user", "content": words(chance, chance.randint(32, 160))})
                endpoint, model = chance.choice(self._tenants[tenant]), next(self._models)
                reply = await chat(session, endpoint, model=model, messages=messages, max_tokens=24)
                self.replies.append(reply)
                messages.append({"role": "assistant", "content": reply.text})
                await asyncio.sleep(chance.uniform(0, 1))
