"""How the C++ kernels divide a step among 64 threads, and that no result depends on the division."""

import math
from dataclasses import replace

import pytest
import torch

from harness.batches import batch_of, state_batch_of
from harness.checkpoints import write_checkpoint
from saltgate.engine import LLM, SamplingParams
from saltgate.engine.formats.int8 import Int8Rows
from saltgate.engine.formats.kv import KVTypes
from saltgate.engine.kernels.layout import KVShape, Routing
from tests.support.engines import all_logits
from tests.support.kernels import cpu_kernels

THREADS, CPU, BF16 = 64, torch.device("cpu"), torch.bfloat16


@pytest.fixture
def kernels(missing):
    return cpu_kernels("portable", missing, THREADS)


def task_counts(kernels, operation, *arguments):
    """The number of tasks in each job that the pool is given for `operation`."""
    _, replay = kernels.recorder()(lambda: operation(*arguments))
    [part] = replay.parts
    return kernels._native.count_tasks(*part.args)


def busy_share(tasks):
    """Of the threads' time in a job of equal tasks."""
    return tasks / (THREADS * math.ceil(tasks / THREADS))


def product_of(kernels, outputs, depth):
    return kernels.int8_product(Int8Rows(torch.zeros(outputs, depth, dtype=torch.int8), torch.ones(outputs)))


@pytest.mark.parametrize(
    "shapes",
    [
        pytest.param([(6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192)], id="SmolLM2-1.7B"),
        pytest.param([(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)], id="Llama-3.1-8B"),
    ],
)
def test_at_one_stream_every_thread_has_the_same_share_of_each_matrix(kernels, shapes):
    for outputs, depth in shapes:
        _, panels = task_counts(kernels, product_of(kernels, outputs, depth), torch.ones(1, depth))
        assert busy_share(panels) == 1


@pytest.mark.parametrize("context", [2048, 7000, 8192])
@pytest.mark.parametrize(
    ("kv_heads", "head_size"), [(32, 64), (8, 128)], ids=["SmolLM2-1.7B", "Llama-3.1-8B"]
)
def test_at_one_stream_attention_is_divided_by_context(kernels, kv_heads, head_size, context):
    heads, block_size = 32, 16
    # Every place in the table names the one block, which is all that the division needs.
    batch = replace(
        batch_of([(0, 0, 1)], block_size, CPU),
        positions=torch.tensor([context - 1], dtype=torch.int32),
        block_tables=torch.zeros(1, math.ceil(context / block_size), dtype=torch.int32),
    )
    cache = kernels.allocate_kv(KVShape(1, kv_heads, block_size, head_size), KVTypes(BF16, BF16), CPU)
    spans, _ = task_counts(kernels, kernels.attention, torch.ones(1, heads, head_size), cache, batch, 1.0)
    assert busy_share(spans) >= (0.875 if context == 7000 else 1)


def test_a_narrow_matrix_is_divided_by_rows_when_they_are_many(kernels):
    rows, panels = task_counts(kernels, product_of(kernels, 960, 960), torch.ones(128, 960))
    assert busy_share(rows) == 1
    assert panels >= THREADS


def test_one_tokens_experts_are_divided_evenly(kernels):
    chosen, width, inner = 8, 2048, 768  # Qwen3-30B-A3B
    gate_up, down = product_of(kernels, 2 * inner, width), product_of(kernels, width, inner)
    routing = Routing(torch.arange(chosen, dtype=torch.int32)[None], torch.ones(1, chosen))
    mixture = kernels.mixture([gate_up] * chosen, [down] * chosen)
    _, gate_ups, gates, downs, _ = task_counts(kernels, mixture, torch.ones(1, width), routing)
    assert busy_share(gate_ups) == busy_share(downs) == 1
    assert gates == chosen


@pytest.mark.parametrize("heads", [16, 32])  # Qwen3.5-2B and -9B
def test_one_sequences_recurrent_state_is_divided_evenly(kernels, heads):
    size, batch = 128, state_batch_of([(0, [0])], CPU)
    x = torch.ones(1, channels := (2 * 16 + heads) * size)
    convolution = x, torch.ones(4, channels), torch.ones(1, 3, channels), batch
    recurrence = x, torch.ones(1, 2 * heads), -torch.ones(2, heads), torch.ones(1, heads, size, size), batch
    [spans] = task_counts(kernels, kernels.convolve, *convolution)
    [strips] = task_counts(kernels, kernels.delta_rule, *recurrence)
    assert spans >= THREADS
    assert busy_share(strips) == 1


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("qwen3_moe", {}), ("qwen3_5_text", {"linear_value_head_dim": 72})],
)
def test_tokens_and_logits_are_the_same_with_1_2_7_and_64_threads(tmp_path, missing, family, changes):
    cpu_kernels("portable", missing, 1)
    model = write_checkpoint(tmp_path, family=family, **changes)
    prompt = [at * 7 % 256 for at in range(600)]  # long enough for attention to split the context
    sampling = SamplingParams(max_tokens=12, seed=1, top_p=0.9, ignore_eos=True, logprobs=3)

    def results(threads):
        llm = LLM(model, device="cpu", dtype="bfloat16", threads=threads, kv_cache_tokens=1024)
        [reply] = llm.generate([prompt], sampling)[0].choices
        return reply.token_ids, reply.logprobs, all_logits(llm, prompt).numpy().tobytes()

    alone = results(1)
    for threads in (2, 7, THREADS):
        assert results(threads) == alone
