"""The library, with real processes for its ranks and stages."""

import gc
import shutil
import time
from queue import SimpleQueue

import psutil
import pytest

from harness.checkpoints import write_checkpoint
from harness.programs import wait_for
from saltgate.engine import LLM, ModelError, SamplingParams
from saltgate.engine.config import TierConfig
from saltgate.engine.devices.collectives import RankGroup
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.messages import Endpoint, Generate, Peer, RetainedRange, Retention

pytestmark = pytest.mark.own_network

EXACT = {"device": "cpu", "quantization": "none", "dtype": "float32"}
GREEDY = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
PROMPT = list(b"Salt is mined, or won from the sea. " * 4)


def ranks():
    """Those that have ended, and are not reaped yet, count too."""
    return psutil.Process().children()


def tokens_of(llm, *prompts):
    return [one.choices[0].token_ids for one in llm.generate(list(prompts), GREEDY)]


def echoed_logprobs(llm):
    [completion] = llm.generate([PROMPT], SamplingParams(max_tokens=9, temperature=0, echo=True, logprobs=0))
    return [one.chosen.logprob for one in completion.choices[0].logprobs[1:]]


@pytest.fixture(autouse=True)
def no_rank_is_left(forked_starts):
    forked_starts.connect()  # its server is a child too
    before = ranks()
    yield
    wait_for(lambda: (gc.collect(), set(ranks()) <= set(before))[1])


def newest_rank():
    return max(ranks(), key=psutil.Process.create_time)


def test_two_ranks_give_the_same_tokens_with_a_draft_model_and_stop_when_one_dies(tiny_model):
    prompts = PROMPT, "a", PROMPT[5:70]
    llm = LLM(tiny_model, tensor_parallel_size=2, threads=3, draft_model=str(tiny_model), **EXACT)
    assert "2 ranks, each on a CPU (1 thread)" in llm.description
    llm._core._speculator.drafter.cost = 0.01  # a model is too dear to draft for itself
    alone = LLM(tiny_model, threads=1, **EXACT)
    assert tokens_of(llm, *prompts) == tokens_of(alone, *prompts)
    assert echoed_logprobs(llm) == pytest.approx(echoed_logprobs(alone), abs=1e-3)
    assert llm.generate([PROMPT], GREEDY)[0].accepted_tokens > 0
    listening = [one.laddr.ip for one in newest_rank().net_connections() if one.status == "LISTEN"]
    assert set(listening) <= {"127.0.0.1"}
    newest_rank().kill()
    for _ in range(2):
        with pytest.raises(ModelError, match="rank 1 of the model ended with status -9"):
            tokens_of(llm, PROMPT)


def test_whole_pages_of_each_kind_come_back_from_disk_but_not_for_another_size(tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    model = write_checkpoint(tmp_path / "model", family="qwen3_5_text", **layers)

    def start(size, **more):
        tiers = TierConfig(disk_tokens=None, folder=str(tmp_path / "cache"))
        return LLM(model, tensor_parallel_size=size, threads=1, tiers=tiers, **EXACT, **more)

    writer, until_ms = start(2)._core, int(time.time() + 3600) * 1000
    retained = [RetainedRange(0, 128, until_ms), RetainedRange(128, 128, until_ms)]
    writer.add(Generate("", PROMPT, GREEDY, b"", retention=Retention("owner", 0, new=retained)))
    while writer.request_count:
        writer.step()
    writer.tiers.transfers.flush()
    for pages in writer._runner.pages:
        assert [len(page) for page in pages.read([0, 1])] == [pages.block_bytes] * 2
        with pytest.raises(ValueError, match="a page has"):
            pages.write([0], [bytes(pages.block_bytes - 1)])

    staged = start(2, pipeline_parallel_size=2, pipeline_layer_partition="3,1")  # which changes no page
    assert "2 stages (3, 1 layers), each with 2 ranks" in staged.description
    [in_stages] = staged.generate([PROMPT], GREEDY)
    [restored], [alone] = (start(size).generate([PROMPT], GREEDY) for size in (2, 1))
    assert (restored.reused_tokens, alone.reused_tokens) == (128, 0)
    assert restored.choices[0].token_ids == alone.choices[0].token_ids

    assert in_stages == restored
    [stage] = [one for one in ranks() if one.children() and "local_stage" in " ".join(one.cmdline())]
    stage.kill()
    for _ in range(2):
        with pytest.raises(ModelError, match="stage 0 of the model ended"):
            tokens_of(staged, PROMPT)


def test_pages_are_transferred_between_pipelines_that_are_divided_differently(tmp_path):
    def fetch_remote(names):
        sent = SimpleQueue()
        sender._core.scheduler.caches.send_to_peer(names, lambda pages: sent.put(list(pages)))
        yield from sent.get()

    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    model = write_checkpoint(tmp_path, family="qwen3_5_text", **layers)
    sender, receiver = (
        LLM(model, pipeline_parallel_size=2, pipeline_layer_partition=counts, threads=1, **EXACT)
        for counts in ("1,3", "3, 1")
    )
    prompt, core, events = PROMPT[:129], receiver._core, []
    sender.generate([prompt], SamplingParams(max_tokens=1))
    core.add(Generate("other", [1], GREEDY, b""))  # so that the pages come between micro-batches
    core.step()
    core.add(
        Generate("", prompt, GREEDY, b"", peer=Peer(Endpoint("127.0.0.1", 0), 128, 60_000)), fetch_remote
    )
    while core.request_count:
        events += [one for one in core.step() if one.request_id == ""]
    started, *deltas, _ = events
    assert (started.reused_tokens, started.transfer) == (128, "done")
    assert [[one.token_ids[0] for one in deltas]] == tokens_of(LLM(model, threads=1, **EXACT), prompt)


def test_a_step_that_is_interrupted_stops_the_ranks(tiny_model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    llm = LLM(tiny_model, tensor_parallel_size=2, threads=1, device="cpu")
    with monkeypatch.context() as patch:
        patch.setattr(RankGroup, "broadcast", interrupt)
        with pytest.raises(KeyboardInterrupt):
            tokens_of(llm, PROMPT)
    with pytest.raises(ModelError, match="load the model again"):
        tokens_of(llm, PROMPT)


@pytest.mark.parametrize(
    ("mishap", "cause"), [("files", "rank 1: .*is not a folder"), ("kill", "rank 1 .* ended with status -9")]
)
def test_a_rank_that_cannot_load_is_reported(tiny_model, tmp_path, monkeypatch, mishap, cause):
    model, load = shutil.copytree(tiny_model, tmp_path / "model"), ModelSource.load

    def load_then_fail(source, context):
        rank = newest_rank()
        rank.suspend()  # it is still importing torch
        loaded = load(source, context)
        shutil.rmtree(model)
        rank.resume() if mishap == "files" else rank.kill()
        return loaded

    monkeypatch.setenv("PYTHONFAULTHANDLER", "1")  # so that the rank is not forked, with torch imported
    monkeypatch.setattr(ModelSource, "load", load_then_fail)
    with pytest.raises(ModelError, match=cause):
        LLM(model, tensor_parallel_size=2, threads=1, **EXACT)
