"""Chat requests with a leased prefix, timed to their first token."""

import json
import random
import time
from dataclasses import dataclass

import httpx

from benchmarks.servers import Endpoint

# One token each in SmolLM2, with the space before it.
_WORDS = "salt sea rock wind rain sand wave tide fish boat rope sail star moon fire stone".split()  # noqa: SIM905


@dataclass(frozen=True)
class Answer:
    seconds: float
    read: int
    written: int
    reused: int
    choices: object


def words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(_WORDS, k=count))


def ask(client: httpx.Client, endpoint: Endpoint, model: str, prefix: str, question: str) -> Answer:
    """It asks for one token, and so the time includes settling."""
    system = {"role": "system", "content": prefix, "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    body = {
        "model": model,
        "messages": [system, {"role": "user", "content": question}],
        "prompt_cache_options": {"mode": "explicit"},
        "max_tokens": 1,
        "temperature": 0,
        "logprobs": True,
    }
    return timed(client, endpoint, "/v1/chat/completions", body)


def ask_plainly(client: httpx.Client, endpoint: Endpoint, model: str, prefix: str, question: str) -> Answer:
    """The same without a chat template, and so without a lease."""
    body = {"model": model, "prompt": f"{prefix} {question}", "max_tokens": 1, "temperature": 0}
    return timed(client, endpoint, "/v1/completions", body)


def timed(client: httpx.Client, endpoint: Endpoint, path: str, body: object) -> Answer:
    content, headers = json.dumps(body), {"authorization": f"Bearer {endpoint.key}"}
    began = time.perf_counter()
    response = client.post(endpoint.url + path, content=content, headers=headers)
    seconds, reply = time.perf_counter() - began, response.raise_for_status().json()
    billed, cache = reply["usage"]["prompt_tokens_details"], reply["saltgate"]["cache"]
    return Answer(
        seconds,
        billed["cached_tokens"],
        billed["cache_write_tokens"],
        cache["reused_tokens"],
        reply["choices"],
    )
