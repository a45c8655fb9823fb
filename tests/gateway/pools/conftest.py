import asyncio
import tempfile
from pathlib import Path

import pytest

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.routing.directory import MemoryDirectory
from saltgate.gateway.config import PoolConfig
from tests.support.cluster import eventually
from tests.support.engines import KINDS, ScriptedEngine
from tests.support.scripted_pool import Engine, Worker


@pytest.fixture
async def start(tiny_model):
    """Starts scripted replicas in these roles, and returns a worker, whose `others` share the pool."""
    tokenizer, engines, tasks = Tokenizer(Checkpoint(tiny_model)), [], []

    async def start(*roles, kind="dense", identities=(), rooms=(), others=0, **config):
        own = []
        for identity, room in zip(
            identities or [b"same"] * len(roles), rooms or [10**9] * len(roles), strict=True
        ):
            core = ScriptedEngine(
                tokenizer, _next_token, blocks=64, budget=16, identity=identity, room=room, **KINDS[kind]
            )
            own.append(Engine(core, folder))
        engines.extend(own)
        config, directory = PoolConfig(**{"prefill_min_tokens": 20} | config), MemoryDirectory()
        workers = [Worker(own, roles, config, directory) for _ in range(1 + others)]
        tasks.extend(one.task for one in workers)
        await eventually(lambda: all(one.is_connected for one in workers))
        workers[0].others = workers[1:]
        return workers[0]

    with tempfile.TemporaryDirectory() as name:  # a short path, for the sockets
        folder = Path(name)
        yield start
        for engine in engines:
            if not engine._is_dead:
                await eventually(lambda engine=engine: engine.core.holds_nothing)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for engine in engines:
            engine.kill()


def _next_token(sequence):
    return ord("a") + sum(sequence.tokens) % 26
