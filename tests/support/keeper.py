"""A backend that sells leases, and whose every move the test makes. A token is a byte of a message."""

import asyncio

from billing.tokens import Tokens
from engine import SamplingParams
from engine.messages import ModelInfo, Occupancy, TierTokens
from engine.text.parts import Part
from engine.text.places import Place
from gateway.backends.interface import CacheMarker, Conversation, Rendered, Work
from gateway.backends.output import Output
from gateway.errors import model_failed
from gateway.inference.request import CacheOptions, InferenceRequest, Origin


class ScriptedJob:
    def __init__(self, job, listener):
        self.job, self.listener, self.reused, self.has_ended = job, listener, 0, False
        self.computed, self.has_started = 0, False

    def start(self, reused=0):
        self.reused, self.has_started = reused, True
        self.listener.started(Tokens(self.job.rendered.tokens - reused, reused))

    def finish(self):
        self.end_prefill()
        self.end()

    def end_prefill(self):
        self.computed = self.job.rendered.tokens - self.reused
        self.listener.produced(Output(0, [Part("text", "a")]), 1)

    def end(self, output=2):
        self.listener.produced(Output(0, [Part("text", "a")], [], "length"), output)
        self._end(Work(Tokens(self.computed, self.reused, output=output), aborted=False))

    def abort(self, computed=0):
        if not self.has_ended:
            self._end(Work(Tokens(computed or self.computed, self.reused), aborted=True))

    def fail(self):
        self._end(model_failed("It broke."))

    def _end(self, ending):
        self.has_ended = True
        self.listener.ended(ending)


class ScriptedKeeper:
    is_ready, max_model_len = True, None

    def __init__(self, block_size, pool, snapshot_tokens=0):
        self.keeper, self.jobs, self.purged = self, {}, {}
        self.info = ModelInfo(10**6, 256, "scripted", block_size, TierTokens(0, 0, pool), snapshot_tokens)
        self.occupancy = Occupancy("", TierTokens(0, 0, 0), has_room=True)

    def check_available(self):
        pass

    def purge(self, epochs):
        self.purged |= epochs

    async def render(self, prompts, sampling):
        [chat] = prompts
        tokens = list(chat.messages[0]["content"].encode())
        return [Rendered(tokens, len(tokens), marker_offsets=[one.place.character for one in chat.markers])]

    async def cached_tokens(self, rendered, salt):
        return 0

    def generate(self, job, listener):
        scripted = ScriptedJob(job, listener)
        self._arrival(job.id.partition("/")[0]).set_result(scripted)
        return scripted

    def has_job(self, reply):
        return self._arrival(reply.id).done()

    async def job_of(self, reply):
        return await asyncio.wait_for(self._arrival(reply.id), 20)

    async def run(self):
        await asyncio.Future()

    def _arrival(self, request_id):
        return self.jobs.setdefault(request_id, asyncio.get_running_loop().create_future())


async def begin(worker, caller, text, markers=(), model="m", **options):
    """`markers` are offsets with TTLs."""
    marked = [CacheMarker(Place(0, offset), ttl, "marker") for offset, ttl in markers]
    request = InferenceRequest(
        route="/",
        model=model,
        prompts=[Conversation([{"role": "user", "content": text}], marked)],
        sampling=SamplingParams(max_tokens=2, temperature=0),
        caching=CacheOptions(**options),
    )
    return await worker.inference.start(Origin(worker.catalog.latest(caller), None, {}), request)
