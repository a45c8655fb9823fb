"""Whether the engine stays up under mixed traffic that fills its KV cache, with nothing left to compile."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any
from unittest.mock import patch

import torch
from triton import knobs

from benchmarks.gpu.client import Client
from benchmarks.gpu.models import Model
from benchmarks.gpu.results import Check, Result
from saltgate.engine.grammar.source import grammar_for_constraint
from saltgate.engine.sampling_params import OutputConstraint, SamplingParams

_REPEATING: dict[str, Any] = {"temperature": 0, "logit_bias": {300: 100}}  # so that it is drafted for
_KINDS: list[dict[str, Any]] = [
    _REPEATING,
    {"temperature": 0.8, "top_p": 0.9, "top_k": 40},
    {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"constraint": OutputConstraint("regex", "[w0-9]{200,}")},
    {"n": 2, "logprobs": 5, "min_tokens": 4, "seed": 1},
]
_ABORTED_SHARE = 0.1
_STEPS_BETWEEN_ABORTS = 5


def survive_traffic(model: Model, device: str, streams: int, reply_tokens: int) -> Iterator[Result]:
    client = Client(model, device=device, speculative="ngram", max_num_seqs=streams)
    core, capture = client.core, torch.cuda.CUDAGraph.capture_begin
    yield core.info.description
    pool, compiled = core.info.tier_sizes.device, []
    with (
        patch.object(
            knobs.runtime, "jit_post_compile_hook", lambda **about: compiled.append(about["fn"].name)
        ),
        patch.object(torch.cuda.CUDAGraph, "capture_begin", autospec=True, side_effect=capture) as captures,
    ):
        _add(client, 20, reply_tokens, _REPEATING)
        client.finish_all()
        # The prompts that may run at once come to a quarter more than the cache holds.
        longest = min(5 * pool // (2 * streams), core.info.max_model_len - reply_tokens)
        lengths = [1 + longest * index // (streams + streams // 4) for index in range(streams + streams // 4)]
        client.random.shuffle(lengths)
        requests = [_add(client, length, reply_tokens, kind) for length, kind in zip(lengths, cycle(_KINDS))]
        doomed, steps, fullest = requests[:: round(1 / _ABORTED_SHARE)], 0, 0
        while core.request_count:
            client.step()
            steps, fullest = steps + 1, max(fullest, core.used_tokens().device)
            if steps % _STEPS_BETWEEN_ABORTS == 0 and (
                begun := [one for one in doomed if client.generated[one]]
            ):
                doomed.remove(begun[0])
                core.abort(begun[0])
    accepted = sum(one.accepted_tokens for one in client.finished.values())
    yield f"{len(requests)} requests in {steps:,} steps, with {accepted:,} drafts accepted"
    yield Check("share of the KV cache that was never used", 1 - fullest / pool, 0.01)
    yield Check("runs without an accepted draft", not accepted, 0)
    yield Check(f"kernels compiled once ready {sorted(set(compiled))}", len(compiled), 0)
    yield Check("graphs captured once ready", captures.call_count, 0)
    yield Check(
        "times that torch had to free memory to find some",
        torch.cuda.memory_stats().get("num_alloc_retries", 0),
        0,
    )


def _add(client: Client, length: int, reply_tokens: int, kind: dict[str, Any]) -> str:
    sampling = SamplingParams(max_tokens=reply_tokens, **kind)
    grammar = grammar_for_constraint(sampling.constraint).source if sampling.constraint else None
    return client.add(client.random_prompt(length), sampling, grammar=grammar)
