"""Requests and token counts are given the memory of their own salt, which a purge empties."""

from base64 import b64encode
from types import SimpleNamespace

import msgspec

from saltgate.billing.caching.repository import purge_cache
from saltgate.gateway.dialects.anthropic.routes import count_message_tokens
from saltgate.gateway.dialects.bedrock.routes import count_tokens
from saltgate.gateway.dialects.openai.responses.routes import count_input_tokens
from tests.support.backends import LeasingBackend, begin
from tests.support.cluster import eventually


class RememberingBackend(LeasingBackend):
    """It notes whether the memory that it was last given had been given to it before."""

    def _note(self, memory):
        self.was_known = bool(memory.get("test", "prompt"))
        memory.put("test", "prompt", b"seen")

    async def render(self, prompts, sampling, memory):
        self._note(memory)
        return await super().render(prompts, sampling, memory)

    async def count_tokens(self, prompt, memory):
        self._note(memory)
        return 1


async def test_each_salt_has_a_memory_of_its_own_until_a_purge(new_cluster):
    cluster = await new_cluster(lambda: {"m": RememberingBackend(4, 1000)})
    await cluster.books.price()
    one, other, worker = await cluster.caller(), await cluster.caller(), cluster.workers[0]
    backend = worker.backends["m"]

    async def was_known(caller, **options):
        reply = await begin(worker, caller, "Hi", **options)
        (await backend.job_of(reply)).finish()
        await eventually(lambda: not worker.inference.running_count)
        return backend.was_known

    for expected in (False, True):
        for caller, options in ((one, {}), (other, {}), (one, {"salt": "a"}), (one, {"key": "a"})):
            assert await was_known(caller, **options) == expected

    request = SimpleNamespace(auth=one)
    asked = {"messages": [{"role": "user", "content": "Hi"}]}
    converse = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}

    def invoking(salt):
        return {"invokeModel": {"body": b64encode(msgspec.json.encode(asked | salt)).decode()}}

    counts = [
        lambda salt: count_message_tokens.fn(worker, request, {"model": "m", **asked, **salt}),
        lambda salt: count_input_tokens.fn(worker, request, {"model": "m", "input": "Hi", **salt}),
        lambda salt: count_tokens.fn(worker, request, "m", {"input": invoking(salt)}),
        lambda salt: count_tokens.fn(
            worker, request, "m", {"input": {"converse": converse | {"additionalModelRequestFields": salt}}}
        ),
    ]
    for number, count in enumerate(counts):
        for field in ("cache_salt", "prompt_cache_key"):
            for value, expected in (("a", True), (f"new {number}", False)):
                await count({field: value})
                assert backend.was_known == expected

    for caller in (one, other):
        await cluster.books.do(purge_cache, caller.tenant.id)
    await cluster.refresh()
    await eventually(lambda: worker.models.memory.size == 0)
    assert not await was_known(one)
