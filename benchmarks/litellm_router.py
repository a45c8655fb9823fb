"""Offers a load to `litellm.Router`, in the same process. It runs in LiteLLM's own environment.

It reads the router's settings and the load as JSON. It writes a line as it begins, and then the outcomes.
"""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Any

import litellm  # type: ignore[import-not-found]

from benchmarks.open_load import Arrival, offer


async def main(settings: dict[str, Any], warm_up: list[Any], load: list[Any]) -> None:
    litellm.telemetry, litellm.suppress_debug_info = False, True
    router = litellm.Router(**settings)

    async def send(body: dict[str, Any]) -> AsyncIterator[str]:
        reply = await router.acompletion(**body)
        if not body["stream"]:
            yield reply.id
            return
        tokens = 0
        async for chunk in reply:
            if chunk.choices and (text := chunk.choices[0].delta.content):
                tokens += len(text.split())
                yield chunk.id
        if tokens < body["max_tokens"]:
            raise EOFError("the stream ended early, with no error")

    await offer(map(Arrival._make, warm_up), send)
    print("begun", flush=True)
    print(json.dumps([asdict(one) for one in await offer(map(Arrival._make, load), send)]))


if __name__ == "__main__":
    asyncio.run(main(**json.load(sys.stdin)))
