"""A pool of scripted engines on real sockets. Their model checks every KV slot and state that it reads."""

import asyncio
import random
import socket
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count

from msgspec.structs import replace

from saltgate.billing.pools.schemas import Replica, ReplicaStatus
from saltgate.billing.prices.tokens import Tokens
from saltgate.engine import SamplingParams
from saltgate.engine.distributed.handshake import PeerListener
from saltgate.engine.errors import NoRoomError
from saltgate.engine.messages import Allowance, Endpoint, RetainedRange, Retention
from saltgate.engine.process.server import EngineServer
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.engine import EngineBackend
from saltgate.gateway.backends.interface import Job, JobOutput, JobStarted, Rendered
from saltgate.gateway.backends.pool.replica_pool import ReplicaPool
from saltgate.gateway.errors import ApiError
from saltgate.gateway.leases.charge import BilledPrompt

KEY = b"the pool's key"
PROMPT = random.Random(0).choices(range(200), k=50)

_ids = count()


class Engine(EngineServer):
    """While `may_step` is clear, it answers questions and computes nothing."""

    def __init__(self, core, folder):
        self.core, self.may_step, self._is_dead = core, threading.Event(), False
        self.may_step.set()
        self.steps_left, step = None, core.step
        core.step = lambda: step() if self._may_step() else time.sleep(0.002) or []
        self._network = socket.create_server(("127.0.0.1", 0))
        self.endpoint = Endpoint(*self._network.getsockname())
        super().__init__(core, folder / f"{next(_ids)}", PeerListener(self._network, KEY))
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def computed(self):
        return sum(self.core.model.step_sizes)

    def kill(self):
        self._is_dead = True
        self._thread.join()

    def _may_step(self):
        return self.may_step.is_set() and (
            self.steps_left is None or len(self.core.model.step_sizes) < self.steps_left
        )

    def _pause(self):
        if self._is_dead:
            raise SystemExit
        return min(0.01, super()._pause())

    def _serve(self):
        with suppress(SystemExit):
            self.serve_forever()
        for key in self._selector.get_map().values():
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()


class Asked:
    def __init__(self, backend, prompt, salt=b"a", max_tokens=9, allowance=None, retention=None):
        self.starts, self.text = [], ""
        self.control = JobControl(allowance or Allowance(max_tokens, True))
        job = Job(
            request_id=str(next(_ids)),
            rendered=Rendered(prompt, len(prompt)),
            sampling=SamplingParams(max_tokens=max_tokens),
            salt=salt,
            control=self.control,
            retention=retention,
        )
        self.ending = asyncio.create_task(self._execute(backend, job))

    async def _execute(self, backend, job):
        def take(event):
            events.append(event)
            if isinstance(event, JobStarted):
                self.starts.append(Tokens(job.rendered.tokens - event.reused_tokens, event.reused_tokens))
            elif isinstance(event, JobOutput):
                self.text += event.output.text

        events = []
        try:
            await backend.execute(job, take)
        except (ApiError, NoRoomError) as error:
            return error
        return events[-1]

    def __await__(self):
        yield from asyncio.wait_for(self.ending, 30).__await__()
        return self

    @property
    def tokens(self):
        return BilledPrompt.as_reported(self.ending.result()).tokens


class Worker:
    """One worker's view of a pool of `engines`."""

    def __init__(self, engines, roles, config, directory):
        self.engines, self.directory = engines, directory
        self.pool = ReplicaPool("m", config, engines[0].core.info, KEY, directory)
        self.backend = EngineBackend(self.pool, engines[0].core.tokenizer)
        statuses = [ReplicaStatus("ready", "", *one.endpoint) for one in engines]
        self._replicas = [
            Replica(f"rep_{number}", "m", number, role, "serving", status, None, datetime.now(UTC))
            for number, (role, status) in enumerate(zip(roles, statuses, strict=True))
        ]
        self.task = asyncio.create_task(self.backend.run())
        self.drain()

    @property
    def is_connected(self):
        return len(self.pool._members.connected()) == len(self.engines)

    def drain(self, *numbers):
        """Drains these replicas, and resumes the others."""
        self.pool.follow(
            [replace(one, state="draining") if one.number in numbers else one for one in self._replicas]
        )

    def ask(self, prompt=PROMPT, **options):
        return Asked(self.backend, prompt, **options)


def lease(engine, stop, *, is_new):
    keeps = [RetainedRange(first, stop, engine.core.now_ms + 10**12) for first in (0, stop)]
    return Retention("a", 0, *(([], keeps) if is_new else (keeps, [])))
