"""Streams completions from OpenVINO GenAI's continuous batching. It runs in OpenVINO's own environment.

It does only what the benchmark needs: token ids go in, the choice is greedy, and no token is turned to text.
"""

import argparse
import asyncio
import json
from itertools import count
from typing import Any

import numpy as np
import openvino  # type: ignore[import-not-found]
import openvino_genai  # type: ignore[import-not-found]
from aiohttp import web

_BLOCK_TOKENS = 32  # of its KV cache on a CPU
_STEP_TOKENS = 512
_ACTIVATION_GROUP = "128"  # columns that share an int8 scale: faster than its default of 32, and less exact


class Engine:
    def __init__(self, folder: str, threads: int, kv_tokens: int) -> None:
        scheduling = openvino_genai.SchedulerConfig()
        scheduling.num_kv_blocks = kv_tokens // _BLOCK_TOKENS
        scheduling.max_num_batched_tokens = _STEP_TOKENS
        properties = {"INFERENCE_NUM_THREADS": threads, "DYNAMIC_QUANTIZATION_GROUP_SIZE": _ACTIVATION_GROUP}
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties)
        self._ids = count()
        self._running: dict[Any, asyncio.Queue[int]] = {}  # by the request's handle
        self._has_work = asyncio.Event()

    def add(self, prompt: list[int], max_tokens: int) -> asyncio.Queue[int]:
        config = openvino_genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True)
        ids = openvino.Tensor(np.array([prompt], np.int64))
        tokens = self._running[self._pipeline.add_request(next(self._ids), ids, config)] = asyncio.Queue()
        self._has_work.set()
        return tokens

    async def run(self) -> None:
        while await self._has_work.wait():
            await asyncio.to_thread(self._pipeline.step)
            for handle, tokens in list(self._running.items()):
                while handle.can_read():
                    for token in (one for output in handle.read().values() for one in output.generated_ids):
                        tokens.put_nowait(token)
                if handle.get_status() != openvino_genai.GenerationStatus.RUNNING:
                    del self._running[handle]
            if not self._running:
                self._has_work.clear()


async def serve(engine: Engine, port: int) -> None:
    async def complete(request: web.Request) -> web.StreamResponse:
        body, response = await request.json(), web.StreamResponse()
        tokens = engine.add(body["prompt"], body["max_tokens"])
        await response.prepare(request)
        for _ in range(body["max_tokens"]):
            await response.write(_event(choices=[{"text": str(await tokens.get())}]))
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
        await response.write_eof(_event(usage=usage))
        return response

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.get("/health", health)])
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    await engine.run()


def _event(**fields: object) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    for option in ("--threads", "--kv-tokens", "--port"):
        parser.add_argument(option, type=int, required=True)
    given = parser.parse_args()
    asyncio.run(serve(Engine(given.folder, given.threads, given.kv_tokens), given.port))


if __name__ == "__main__":
    main()
