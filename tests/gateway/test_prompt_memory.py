"""A worker's memory of prompts: whom it serves, how much it holds and for how long, and where work runs."""

import asyncio
import hashlib
import random
import threading
import time
from array import array
from base64 import b64encode

import msgspec

from harness.checkpoints import write_tokenizer
from harness.programs import wait_for
from saltgate.billing.caching.prefixes import block_hashes_of
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.distributed.framing import frame
from saltgate.engine.text.chat import Tool
from saltgate.engine.text.pending import ready
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.prompt_memory import KEPT_SECONDS, PromptMemory
from saltgate.gateway.backends.tokenizing import count_tokens, tokenized
from saltgate.gateway.fairness.queues import WorkQueues
from saltgate.gateway.fairness.requester import Requester
from saltgate.gateway.prompts import Conversation, ConversationMessage, TextPart
from tests.support.server import MODEL, bearer
from tests.support.sweeps import only_on


def conversation(*texts, **options):
    return Conversation([ConversationMessage("user", parts=[TextPart(text)]) for text in texts], **options)


def test_a_flood_takes_room_only_from_its_own_tenant():
    whole = PromptMemory(100_000)
    quiet = whole.under("quiet", 0, b"a")
    for number in range(20):
        quiet.put("kind", str(number), bytes(1000))
    for number in range(1000):
        whole.under("loud", 0, b"%d" % number).put("kind", "text", bytes(1000))
        assert whole.size <= 100_000
    whole.under("loud", 0, b"").put("kind", "x" * 200_000, b"")
    assert whole.size <= 100_000
    assert all(quiet.get("kind", str(number)) for number in range(20))


def test_the_least_recently_used_goes_first():
    memory = PromptMemory(10_000).under("tenant", 0, b"a")
    for number in range(20):
        memory.put("kind", str(number), bytes(1000))
        assert memory.get("kind", "0")
    assert memory.get("kind", "1") is None
    assert memory.get("kind", "19")


def test_entries_go_when_they_are_unused_or_purged():
    now = 0
    whole = PromptMemory(clock=lambda: now)
    kept, purged = whole.under("kept", 0, b"a"), whole.under("purged", 0, b"b")
    for memory, source in ((kept, "used"), (kept, "unused"), (purged, "used")):
        memory.put("kind", source, b"1")
    now = KEPT_SECONDS - 1
    assert kept.get("kind", "used") == purged.get("kind", "used") == b"1"
    now += 1
    whole.sweep({"purged": 1})
    assert (kept.get("kind", "used"), kept.get("kind", "unused"), purged.get("kind", "used")) == (
        b"1",
        None,
        None,
    )
    purged.put("kind", "by a request that was running", b"1")
    now += KEPT_SECONDS
    whole.sweep({"purged": 1})
    assert whole.size == 0


def test_remembered_block_hashes_keep_their_stored_values():
    def as_stored(tokens, salt, model, size, images):
        running, digests = hashlib.sha256(hashlib.sha256(salt).digest()), []
        blocks = [
            array("I", tokens[stop - size : stop]).tobytes() for stop in range(size, len(tokens) + 1, size)
        ]
        blocks = [block + images.get(index, b"") for index, block in enumerate(blocks)]
        for part in [msgspec.json.encode(["blocks", model, size]), *blocks]:
            running.update(part)
            digests.append(running.digest()[:9])
        return b64encode(b"".join(digests)).decode()

    chance, memory, tokens = random.Random(0), PromptMemory().under("tenant", 0, b"a"), []
    for _ in range(200):
        tokens = tokens[: chance.choice([400, 400, chance.randrange(400)])] + chance.choices(range(3), k=70)
        images = chance.choice([{}, {}, {40: chance.choice([b"one", b"two"])}])
        given = tokens, chance.choice([b"a", b"b"]), chance.choice("mn"), chance.choice([1, 2]), images
        assert block_hashes_of(*given, memory) == block_hashes_of(*given) == as_stored(*given)


def test_an_array_of_tokens_reaches_the_engine_as_a_list():
    for tokens in ([], [0, 255, 70_000, 2**32 - 1]):
        assert msgspec.msgpack.decode(frame({"prompt": array("I", tokens)})[4:]) == {"prompt": tokens}


def test_only_long_work_goes_to_a_thread(tmp_path, monkeypatch):
    tokenizer, memory = (
        Tokenizer(Checkpoint(write_tokenizer(tmp_path))),
        PromptMemory().under("tenant", 0, b"a"),
    )
    queues, hops, to_thread = WorkQueues(), [], asyncio.to_thread
    monkeypatch.setattr(asyncio, "to_thread", lambda work: hops.append(work) or to_thread(work))

    def is_in_a_thread(prompt):
        hops.clear()
        asker = Requester(queues, "tenant", queues.for_prompts)
        asyncio.run(asker.run(count_tokens(prompt, tokenizer, 0, memory)))
        asker.exempt()
        return bool(hops)

    assert not is_in_a_thread(conversation("Hi"))
    assert is_in_a_thread(conversation("a" * 10_000))
    assert not is_in_a_thread(conversation("a" * 10_000, "And then?"))
    assert is_in_a_thread(conversation(*["Hi"] * 300))
    assert is_in_a_thread(conversation("<|end|>" * 300))
    assert is_in_a_thread(conversation("Hi", tools=[Tool("tide", None, {}, False, "")]))
    queues.for_the_loop.charge("tenant", 60)
    assert is_in_a_thread(conversation("Hi"))


async def test_a_paying_tenant_whose_prompts_hold_up_the_loop_moves_to_threads(tmp_path, monkeypatch):
    tokenizer, queues = Tokenizer(Checkpoint(write_tokenizer(tmp_path))), WorkQueues()
    processor_seconds = 0
    monkeypatch.setattr(time, "thread_time", lambda: processor_seconds)

    async def renders_on_the_loop(tenant, seconds):
        def begin():
            nonlocal processor_seconds
            processor_seconds += seconds
            return ready(threading.current_thread())

        asker = Requester(queues, tenant, queues.for_prompts)
        thread = await asker.run(tokenized([conversation("Hi")], tokenizer, begin))
        asker.exempt()
        return thread is threading.current_thread()

    assert [await renders_on_the_loop("slow", 1) for _ in range(2)] == [True, False]
    assert all([await renders_on_the_loop("quick", 0.005) for _ in range(50)])


@only_on("sqlite")
def test_the_gauge_rises_with_a_prompt_and_falls_when_its_tenant_purges(server, tenant):
    def remembered():
        return server.metrics()["saltgate_remembered_prompt_bytes",]

    before, messages = remembered(), [{"role": "user", "content": "salt " * 20_000}]
    tenant.post("/messages/count_tokens", json={"model": MODEL, "messages": messages}).raise_for_status()
    wait_for(lambda: remembered() > before + 400_000)
    most = remembered()
    server.http.delete("/v1/account/cache", headers=bearer(tenant.secret)).raise_for_status()
    wait_for(lambda: remembered() < most - 400_000)
