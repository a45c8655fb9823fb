"""An OpenAI-compatible server with a prefix cache and a model's pace, which can be told to fail.

It speaks as vLLM does, and a word is a token. `PUT /condition` takes a `Condition`.
"""

import asyncio
import uuid
from collections import OrderedDict
from typing import Any

import click
import msgspec
from aiohttp import web

FIRST_TOKEN_SECONDS = 0.08
PER_TOKEN_SECONDS = 0.04

_BLOCK_TOKENS = 16
_CACHE_BLOCKS = 2**14


class Condition(msgspec.Struct):
    """How it treats requests for replies. Its list of models is never affected."""

    delay_seconds: float = 0
    status: int = 200


class PrefixCache:
    """Whole blocks, each named by its salt and all the text up to its end. The least recently used go."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def read_and_keep(self, salt: str, tokens: list[str]) -> int:
        """Returns how many of the tokens were cached."""
        name, cached = hash(salt), 0
        for start in range(0, len(tokens) - _BLOCK_TOKENS, _BLOCK_TOKENS):
            name = hash((name, *tokens[start : start + _BLOCK_TOKENS]))
            if cached == start and name in self._blocks:
                cached += _BLOCK_TOKENS
            self._blocks[name] = None
            self._blocks.move_to_end(name)
        while len(self._blocks) > _CACHE_BLOCKS:
            self._blocks.popitem(last=False)
        return cached


class MockMember:
    def __init__(self) -> None:
        self._cache, self._condition = PrefixCache(), Condition()

    async def list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": "mock", "owned_by": "vllm"}]})

    async def set_condition(self, request: web.Request) -> web.Response:
        self._condition = msgspec.json.decode(await request.read(), type=Condition)
        return web.Response()

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        if self._condition.status != 200:
            return web.json_response({"error": {"message": "told to fail"}}, status=self._condition.status)
        prompt = [word for one in body["messages"] for word in (one["role"], *one["content"].split())]
        cached = self._cache.read_and_keep(body.get("cache_salt", ""), prompt)
        reply = _Reply(len(prompt), cached, body.get("max_tokens") or 16)
        first_token = FIRST_TOKEN_SECONDS + self._condition.delay_seconds
        if not body.get("stream"):
            await asyncio.sleep(first_token + (reply.length - 1) * PER_TOKEN_SECONDS)
            return web.json_response(reply.whole())
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for number in range(1, reply.length + 1):
            await asyncio.sleep(first_token if number == 1 else PER_TOKEN_SECONDS)
            await response.write(reply.token(number))
        await response.write_eof(reply.ending())
        return response


class _Reply:
    def __init__(self, prompt_tokens: int, cached: int, length: int) -> None:
        self.length = length
        self._prompt_tokens, self._cached = prompt_tokens, cached
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": 1, "model": "mock"}

    def whole(self) -> dict[str, Any]:
        message = {"role": "assistant", "content": " word" * self.length}
        choice = {"index": 0, "message": message, "finish_reason": "length"}
        return self._body("chat.completion", [choice], self.length)

    def token(self, number: int) -> bytes:
        finish_reason = "length" if number == self.length else None
        return self._event(
            [{"index": 0, "delta": {"content": " word"}, "finish_reason": finish_reason}], number
        )

    def ending(self) -> bytes:
        return self._event([], self.length) + b"data: [DONE]\n\n"

    def _event(self, choices: list[Any], output: int) -> bytes:
        return b"data: %s\n\n" % msgspec.json.encode(self._body("chat.completion.chunk", choices, output))

    def _body(self, kind: str, choices: list[Any], output: int) -> dict[str, Any]:
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": output,
            "total_tokens": self._prompt_tokens + output,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
        return self._head | {"object": kind, "choices": choices, "usage": usage}


@click.command(help=__doc__)
@click.option("--port", type=int, required=True)
def main(port: int) -> None:
    member, app = MockMember(), web.Application()
    app.router.add_get("/v1/models", member.list_models)
    app.router.add_post("/v1/chat/completions", member.chat)
    app.router.add_put("/condition", member.set_condition)
    web.run_app(app, host="127.0.0.1", port=port, handler_cancellation=True, access_log=None)


if __name__ == "__main__":
    main()
