"""The format that `auto` gives the KV cache, and pages that an engine with another format wrote.

The archive has two tiny bfloat16 models, and the blocks that release 0.1.0 (commit 86bef87) kept of the first
48 tokens of `PROMPT` with each of `RELEASED`'s settings. They expire in 2100.
"""

import tarfile
from pathlib import Path
from queue import SimpleQueue

import pytest

from harness.checkpoints import write_checkpoint
from saltgate.engine import LLM, SamplingParams
from saltgate.engine.config import EngineConfig, TierConfig
from saltgate.engine.devices.placement import Placement
from saltgate.engine.messages import Endpoint, Finished, Generate, Peer, RetainedRange, Retention

PROMPT = list(b"Salt is mined, or won from the sea, and sold by weight.")
ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0, logprobs=5)
UNTIL_MS = 4_102_444_800_000
RELEASED = {
    "default": ("window", {}),
    "int8": ("window", {"kv_cache_dtype": "int8"}),
    "int4-values": ("window", {"value_cache_dtype": "int4"}),
    "state": ("state", {}),
    "two-ranks": ("state", {"tensor_parallel_size": 2}),
}


@pytest.fixture
def start(tmp_path):
    with tarfile.open(Path(__file__).with_name("release-0.1.0.cache.tar.xz")) as archive:
        archive.extractall(tmp_path)

    def start(folder, model="window", **settings):
        tiers = TierConfig(disk_tokens=4096, folder=str(tmp_path / "cache" / folder))
        # The other instruction sets round in ways of their own, which would add to the formats' difference.
        settings |= {"device": "cpu", "kernels": "portable"}
        return LLM(tmp_path / model, threads=1, kv_cache_tokens=1024, tiers=tiers, **settings)

    return start


def finish(llm, fetch_remote=None, **request):
    """Runs `PROMPT` to its end, and returns the number of tokens that were reused."""
    core, events = llm._core, []
    core.add(Generate("", PROMPT, ONE_TOKEN, b"", **request), fetch_remote)
    while core.request_count:
        events += core.step()
    core.tiers.transfers.flush()
    return next(one.reused_tokens for one in events if isinstance(one, Finished))


def lease(llm):
    ranges = [RetainedRange(0, 48, UNTIL_MS), RetainedRange(48, 48, UNTIL_MS)]
    return finish(llm, retention=Retention("owner", 0, new=ranges))


def assert_as_computed(llm):
    cached, computed = (llm.generate([PROMPT], ONE_TOKEN, salt=salt)[0] for salt in ("", "unused"))
    assert (cached.reused_tokens, computed.reused_tokens) == (48, 0)
    logprobs = [[top.logprob for top in one.choices[0].logprobs[0].top] for one in (cached, computed)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=0.05)


@pytest.mark.parametrize(
    ("settings", "formats"),
    [
        ({}, ("int8", "int8")),
        ({"quantization": "int4"}, ("int8", "int8")),
        ({"quantization": "fp8", "dtype": "float16"}, ("int8", "int8")),
        ({"value_cache_dtype": "int4"}, ("int8", "int4")),
        ({"key_cache_dtype": "none"}, ("bfloat16", "int8")),
        ({"kv_cache_dtype": "none"}, ("bfloat16", "bfloat16")),
        ({"quantization": "none"}, ("bfloat16", "bfloat16")),
        ({"kernels": "reference"}, ("bfloat16", "bfloat16")),
        ({"dtype": "float32"}, ("float32", "float32")),
    ],
)
def test_auto_is_int8_beside_quantized_weights_on_the_cpp_kernels(settings, formats):
    config = EngineConfig(model="any", device="cpu", threads=1, **settings)
    assert Placement.choose(config, "bfloat16").kv_formats == formats


@pytest.mark.parametrize("folder", RELEASED)
def test_the_first_releases_blocks_are_read_with_the_same_settings(start, folder):
    model, settings = RELEASED[folder]
    llm = start(folder, model, **settings)
    assert "int8 keys" in llm.description
    assert_as_computed(llm)


def test_they_are_read_by_an_unquantized_cache_too_even_after_an_int8_one(start):
    assert lease(start("default")) == 48
    assert_as_computed(start("default", kv_cache_dtype="none"))


def test_blocks_are_converted_where_some_layers_have_no_cache_of_their_own(start, tmp_path):
    write_checkpoint(tmp_path / "sharing", family="gemma4_text")
    lease(start("new", "sharing", dtype="bfloat16", kv_cache_dtype="none"))
    assert_as_computed(start("new", "sharing", dtype="bfloat16"))


def test_int8_blocks_come_back_from_disk(start):
    assert lease(start("new")) == 0
    assert_as_computed(start("new"))


@pytest.mark.parametrize(
    ("before", "after"),
    [({}, {"kv_cache_dtype": "none"}), ({"key_cache_dtype": "none"}, {"value_cache_dtype": "none"})],
    ids=["to unquantized", "to pages of the same size"],
)
def test_quantized_blocks_are_computed_and_saved_again_in_other_formats(start, before, after):
    lease(start("new", **before))
    assert lease(start("new", **after)) == 0
    assert_as_computed(start("new", **after))


@pytest.mark.parametrize(
    ("sending", "receiving", "reused"), [("auto", "auto", 48), ("none", "auto", 48), ("auto", "none", 0)]
)
def test_a_peers_pages_are_converted_or_else_computed(start, sending, receiving, reused):
    def fetch_remote(names):
        sent = SimpleQueue()
        sender._core.scheduler.caches.send_to_peer(names, lambda pages: sent.put(list(pages)))
        yield from sent.get()

    sender, receiver = start("one", kv_cache_dtype=sending), start("other", kv_cache_dtype=receiving)
    finish(sender)
    assert finish(receiver, fetch_remote, peer=Peer(Endpoint("127.0.0.1", 0), 48, 60_000)) == reused
    assert_as_computed(receiver)
