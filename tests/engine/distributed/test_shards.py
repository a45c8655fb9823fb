"""What the ranks compute together. They are threads here, which start far sooner than processes."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from harness.checkpoints import FAMILIES, write_checkpoint
from saltgate.engine import ModelError
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices import placement
from saltgate.engine.formats.int4 import to_int4
from saltgate.engine.loading import calibration
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.weights.shards import MatrixShard
from tests.engine.weights.test_published import AWQ, FP8, GPTQ, publish

pytestmark = pytest.mark.own_network

TOKENS = torch.randint(256, (30,), generator=torch.Generator().manual_seed(0)).tolist()
EXACT = {"quantization": "none", "dtype": "float32"}


class Ranks:
    def __init__(self, folder, size, **settings):
        config = EngineConfig(
            model=str(folder),
            device="cpu",
            threads=1,
            max_model_len=64,
            tensor_parallel_size=size,
            **settings,
        )
        self._sources = [ModelSource(config, rank=rank) for rank in range(size)]
        self._turn = threading.Lock()  # the native kernels are for one thread at a time
        for kernels in (source.placement.kernels for source in self._sources):
            kernels.exchange = partial(self._exchange, kernels.exchange)
        self.runners = [source.runner_for(source.load(), sequences=1) for source in self._sources]

    @torch.inference_mode()  # each thread has its own
    def _computing(self, job, *arguments):
        with self._turn:
            return job(*arguments)

    def _exchange(self, exchange, collective, x):
        return exchange(partial(self._letting_others_compute, collective), x)

    def _letting_others_compute(self, collective, x):
        self._turn.release()
        try:
            collective(x)
        finally:
            self._turn.acquire()

    @torch.inference_mode()
    def logits(self, tokens=TOKENS, chunk_size=17):
        first, *others = self.runners

        def forward(embeddings, indices):
            following = [
                threads.submit(self._computing, one.forward, embeddings.clone(), indices) for one in others
            ]
            result = self._computing(type(first).forward, first, embeddings, indices)
            for one in following:
                one.result()
            return result

        def connect(source):
            source.placement.group.connect(Path(folder), source.placement.device)

        with ThreadPoolExecutor(len(self.runners)) as threads, tempfile.TemporaryDirectory() as folder:
            list(threads.map(connect, self._sources if others else ()))
            first.forward = forward
            return first.model.logits(first.read_alone(tokens, chunk_size))


def error_of(folder, size, exact=None, **settings):
    expected = Ranks(folder, 1, **exact or settings).logits()
    return float((Ranks(folder, size, **settings).logits() - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def written(family, **changes):
        return write_checkpoint(tmp_path_factory.mktemp(family), family=family, **changes)

    return written


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [2, 4])  # with four, the two KV heads are repeated
def test_every_family_gives_the_single_engines_logits(checkpoint, family, size):
    assert error_of(checkpoint(family), size, **EXACT) < 1e-5


def test_a_bias_is_added_once(checkpoint):
    assert error_of(checkpoint("llama", attention_bias=True, mlp_bias=True), 2, **EXACT) < 1e-5


def test_the_reference_kernels_will_do(checkpoint):
    assert error_of(checkpoint("qwen3_moe"), 2, kernels="reference", **EXACT) < 1e-5


@pytest.mark.skipif(torch.cuda.is_available(), reason="these ranks are on the CPU")
def test_so_will_tritons(checkpoint, monkeypatch):
    triton = pytest.importorskip("saltgate.engine.kernels.triton")
    expected = Ranks(checkpoint("qwen3_5_text"), 1, **EXACT).logits(TOKENS[:2])
    monkeypatch.setattr(placement, "select_kernels", lambda _, device, *cores: triton.TritonKernels(device))
    actual = Ranks(checkpoint("qwen3_5_text"), 2, **EXACT).logits(TOKENS[:2])
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_a_rank_has_only_its_part_of_the_cache(checkpoint):
    whole, halves = (Ranks(checkpoint("qwen3_5_text"), size).runners for size in (1, 2))
    wanted = [pages.block_bytes // 2 for pages in whole[0].pages]
    assert [[pages.block_bytes for pages in one.pages] for one in halves] == [wanted, wanted]


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gemma3_text", "qwen3_5_text", "deepseek_v3"])
def test_replayed_steps_give_the_very_logits_of_a_whole_prompt(checkpoint, family):
    stepping, at_once = (Ranks(checkpoint(family), 4, dtype="bfloat16") for _ in range(2))
    assert stepping.logits(TOKENS[:5], chunk_size=1).equal(at_once.logits(TOKENS[:5]))
    assert all(runner._graphs._by_size for runner in stepping.runners)


@pytest.mark.parametrize(
    ("family", "quantization", "most"),
    [("qwen3_moe", "int8", 0.15), ("qwen3_5_text", "int8", 0.15), ("qwen2", "fp8", 0.3)],
)
def test_quantized_parts_are_kept_apart_in_the_store(checkpoint, tmp_path, family, quantization, most):
    settings = {"quantization": quantization, "weights_dir": str(tmp_path)}
    errors = [error_of(checkpoint(family), size, EXACT, **settings) for size in (1, 2, 4, 2, 1)]
    assert max(errors) < most
    assert errors[:2] == errors[:2:-1]
    assert list(tmp_path.glob("*/*/*.rank1of2.safetensors"))


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_int4_is_calibrated_whole_and_then_cut(checkpoint, tmp_path, monkeypatch, family):
    monkeypatch.setattr(calibration, "SAMPLE_LENGTH", 8)
    settings = {"quantization": "int4", "weights_dir": str(tmp_path), "kernels": "reference"}
    first = Ranks(checkpoint(family), 2, **settings).logits()
    # The head is int8, and so rounds what differs.
    torch.testing.assert_close(first, Ranks(checkpoint(family), 1, **settings).logits(), atol=0.05, rtol=0)
    # The C++ rounds activations too, which now and then sends a token to another expert.
    whole, split = (
        Ranks(checkpoint(family), size, **settings | {"kernels": "auto"}).logits() for size in (1, 2)
    )
    assert ((split - whole).norm(dim=1) / whole.norm(dim=1)).median() < 0.04
    with pytest.raises(ModelError, match=r"would begin at 16.*use --quantization int8"):
        Ranks(checkpoint(family), 4, **settings)


@pytest.mark.parametrize("columns", [range(96), range(64, 128), range(96, 176)])
def test_int4_columns_keep_their_values(columns):
    whole = to_int4(torch.randn(8, 176))
    part = MatrixShard(columns=columns).of(whole)
    assert part.dense(len(columns)).equal(whole.dense(176)[:, columns])


@pytest.mark.parametrize(
    ("name", "others", "asked"),
    [
        (AWQ, {}, None),
        (FP8, {"v_proj": None}, None),
        (GPTQ, {"o_proj": None, "down_proj": None, "k_proj": None}, None),
        (GPTQ, {}, "int8"),
    ],
)
def test_published_weights_are_split(checkpoint, tmp_path, name, others, asked):
    square = checkpoint("llama", intermediate_size=64, num_key_value_heads=4, num_hidden_layers=1)
    published, _ = publish(square, tmp_path, name, others)
    assert error_of(published, 2, EXACT, quantization=asked) < 0.04


def test_act_order_is_refused_with_the_way_out(checkpoint, tmp_path):
    square = checkpoint("llama", intermediate_size=64, num_key_value_heads=4, num_hidden_layers=1)
    with pytest.raises(ModelError, match=r"act-order.*use --quantization int8"):
        Ranks(publish(square, tmp_path, GPTQ, {})[0], 2)


@pytest.mark.parametrize(
    ("family", "changes", "size", "cause"),
    [
        ("llama", {}, 3, "4 attention heads do not divide by that; this model can have 1, 2, 4"),
        ("qwen3", {"num_attention_heads": 6, "num_key_value_heads": 3}, 2, "3 KV heads.*can have 1, 3, 6"),
        ("qwen3_5_text", {"linear_num_value_heads": 2}, 4, "2 DeltaNet value heads.*can have 1, 2$"),
        ("llama", {}, 0, "must be at least 1"),
    ],
)
def test_a_size_that_does_not_suit_the_heads_is_refused(checkpoint, family, changes, size, cause):
    with pytest.raises(ModelError, match=cause):
        Ranks(checkpoint(family, **changes), size)


def test_too_few_gpus_are_refused(checkpoint, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ModelError, match="finds only 1 of the GPUs"):
        ModelSource(EngineConfig(model=str(checkpoint("llama")), tensor_parallel_size=2, **EXACT))
