"""Backends whose every move the test makes."""

import asyncio
from itertools import pairwise

from saltgate.engine import SamplingParams
from saltgate.engine.errors import NoRoomError
from saltgate.engine.messages import ModelInfo, Occupancy, TierTokens
from saltgate.engine.text.parts import ReplyPart
from saltgate.gateway.backends.interface import BackendUsage, JobOutput, JobStarted, Rendered
from saltgate.gateway.backends.output import Output
from saltgate.gateway.errors import ApiError, model_failed
from saltgate.gateway.inference.request import InferenceRequest, Origin
from saltgate.gateway.prompts import (
    CacheMarker,
    CacheOptions,
    Conversation,
    ConversationMessage,
    PartPosition,
    TextPart,
)


class ScriptedJob:
    """Its events reach the request path when the test next awaits. An abort ends it with what it has done."""

    def __init__(self, job):
        self.job, self.events = job, asyncio.Queue()
        self.reused, self.computed, self.has_started = 0, 0, False

    def start(self, reused=0):
        self.reused, self.has_started = reused, True
        self.events.put_nowait(JobStarted(reused))

    def reach(self, tokens, finish_reason=None):
        self.events.put_nowait(JobOutput(Output(0, [ReplyPart("text", "a")], [], finish_reason), tokens))

    def end_prefill(self):
        self.computed = self.job.rendered.tokens - self.reused
        self.reach(1)

    def end(self, output=2, finish_reason="length"):
        self.reach(output, finish_reason)
        self.events.put_nowait(BackendUsage(self.computed, self.reused, output))

    def finish(self):
        self.end_prefill()
        self.end()

    def abort(self, computed=0):
        self.events.put_nowait(BackendUsage(computed or self.computed, self.reused, aborted=True))

    def fail(self):
        self.events.put_nowait(model_failed("It broke."))


class ScriptedBackend:
    """It sells no leases, and its prompts are token ids."""

    is_ready, max_model_len, retention, passed_fields = True, None, None, ()
    takes_jobs, is_starting, description = True, False, "a script"
    kind, encoder = "generation", None

    def __init__(self):
        self.jobs = {}

    async def render(self, prompts, sampling, memory):
        return [Rendered(prompt, len(prompt)) for prompt in prompts]

    async def cached_tokens(self, rendered, salt):
        return 0

    async def execute(self, job, emit):
        self.take(scripted := ScriptedJob(job))
        with job.control.watched_by(lambda: job.control.is_aborted and self.abort(scripted)):
            if job.control.is_aborted:
                self.abort(scripted)
            while not isinstance(event := await scripted.events.get(), BackendUsage | ApiError):
                emit(event)
        if isinstance(event, ApiError):
            raise event
        emit(event)

    def take(self, scripted):
        self._arrival(scripted.job.request_id).set_result(scripted)

    def abort(self, scripted):
        scripted.abort()

    def has_job(self, reply):
        return self._arrival(reply.id).done()

    async def job_of(self, reply):
        return await asyncio.wait_for(self._arrival(reply.id), 20)

    async def run(self):
        await asyncio.Future()

    def _arrival(self, request_id):
        return self.jobs.setdefault(request_id, asyncio.get_running_loop().create_future())


class LeasingBackend(ScriptedBackend):
    """It sells leases. A token is a byte of a message."""

    def __init__(self, block_size, pool, snapshot_tokens=0):
        super().__init__()
        self.retention, self.purged = self, {}
        self.info = ModelInfo(10**6, 256, "scripted", block_size, TierTokens(0, 0, pool), snapshot_tokens)
        self.occupancy = Occupancy.when_empty(self.info)
        self.has_room_for = lambda job: True

    def purge(self, epochs):
        self.purged |= epochs

    def take(self, scripted):
        if not self.has_room_for(scripted.job):
            raise NoRoomError
        super().take(scripted)

    async def render(self, prompts, sampling, memory):
        [chat] = prompts
        texts = [part.text.encode() for part in chat.messages[0].parts]
        offsets = [len(b"".join(texts[: one.position.parts])) for one in chat.markers]
        return [Rendered(tokens := list(b"".join(texts)), len(tokens), marker_offsets=offsets)]


async def begin(worker, caller, text, markers=(), model="m", **options):
    """`markers` are offsets with TTLs. The text is cut into parts there."""
    cuts = sorted({0, len(text), *(offset for offset, _ in markers)})
    parts = [TextPart(text[start:stop]) for start, stop in pairwise(cuts)]
    marked = [CacheMarker(PartPosition(0, cuts.index(offset)), ttl, "marker") for offset, ttl in markers]
    request = InferenceRequest(
        route="/",
        model=model,
        prompts=[Conversation([ConversationMessage("user", parts=parts)], marked)],
        sampling=SamplingParams(max_tokens=2, temperature=0),
        caching=CacheOptions(**options),
    )
    return await worker.inference.start(Origin(worker.catalog.latest(caller), None, {}), request)
