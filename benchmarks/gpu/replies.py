"""Whether a model replies alike with CUDA graphs and without, alone and batched, cold and from a tier."""

import math
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.gpu.client import Client
from benchmarks.gpu.models import Model
from benchmarks.gpu.results import Check, Result
from saltgate.engine.config import TierConfig
from saltgate.engine.messages import RetainedRange, Retention, TokenLogprobs
from saltgate.engine.sampling_params import MAX_TOP_LOGPROBS, SamplingParams

_GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=MAX_TOP_LOGPROBS)
_MOST_GAP = 0.25  # the logits spread by about 1, and so does their error after a wrong context
_COARSE_FORMATS = {"fp8", "int4"}  # in which a value that rounding tips to the next level counts for more


def compare_replies(model: Model, device: str, length: int) -> Iterator[Result]:
    """Compares with replies that are computed without graphs, alone and cold. `length` is of whole blocks."""
    pool = 4 * length
    settings: dict[str, Any] = {
        "device": device,
        "kv_cache_tokens": pool,
        "max_num_seqs": 4,
        "max_num_batched_tokens": length // 2,
    }
    limit = _MOST_GAP * (2 if _COARSE_FORMATS & set(model.settings.values()) else 1)
    with tempfile.TemporaryDirectory() as folder:
        eager = Client(model, has_graphs=False, tiers=TierConfig(disk_tokens=pool, folder=folder), **settings)
        prompts = [eager.random_prompt(one) for one in (length + 5, length // 3, 1)]
        expected = [_replies(eager, [prompt], b"alone")[0] for prompt in prompts]

        def check(name: str, replies: list[list[TokenLogprobs]]) -> Check:
            pairs = list(zip(replies, expected, strict=False))
            same = sum(_tokens(one) == _tokens(other) for one, other in pairs)
            return Check(f"{name}, {same} of {len(pairs)} the same", max(gap(*pair) for pair in pairs), limit)

        def from_tier(client: Client, tier: str) -> Iterator[Check]:
            reply, reused = _after_eviction(client, prompts[0], length)
            yield Check(f"tokens that did not come from {tier}", length - reused, 0)
            yield check(f"from {tier}", [reply])

        reference = Client(model, kernels="reference", **settings)
        yield check("on the reference kernels", _replies(reference, prompts, b"batched"))
        yield check("batched", _replies(eager, prompts, b"batched"))
        yield check("from the device's cache", _replies(eager, prompts, b"batched"))
        yield from from_tier(eager, "disk")
        eager.core.tiers.transfers.flush()
    replayed = Client(model, tiers=TierConfig(ram_tokens=pool), **settings)
    yield check("alone with graphs", [_replies(replayed, [prompt], b"alone")[0] for prompt in prompts])
    yield check("batched with graphs", _replies(replayed, prompts, b"batched"))
    yield from from_tier(replayed, "RAM")


def gap(reply: list[TokenLogprobs], expected: list[TokenLogprobs]) -> float:
    """How far the logprobs of a reply's tokens are from the expected ones, up to the first that differs.

    Random weights leave many near ties, so another token counts only by how much less likely it should be.
    """
    widest = 0.0
    for own, wanted in zip(reply, expected, strict=True):
        known = {one.token_id: one.logprob for one in wanted.top}
        logprobs = [own.chosen.logprob, wanted.chosen.logprob, known.get(own.chosen.token_id)]
        if len(finite := [one for one in logprobs if one is not None and math.isfinite(one)]) < 3:
            return math.inf
        widest = max(widest, max(finite) - min(finite))
        if own.chosen.token_id != wanted.chosen.token_id:
            break
    return widest


def _tokens(reply: list[TokenLogprobs]) -> list[int]:
    return [one.chosen.token_id for one in reply]


def _replies(client: Client, prompts: list[list[int]], salt: bytes) -> list[list[TokenLogprobs]]:
    requests = [client.add(prompt, _GREEDY, salt) for prompt in prompts]
    client.finish_all()
    return [client.logprobs[one] for one in requests]


def _after_eviction(client: Client, prompt: list[int], length: int) -> tuple[list[TokenLogprobs], int]:
    """Stores `length` tokens of a prompt and overwrites the device's. Gives the next reply and its reuse."""
    until_ms, one_token = int(time.time() + 3600) * 1000, SamplingParams(max_tokens=1)
    retained = [RetainedRange(0, length, until_ms), RetainedRange(length, length, until_ms)]
    client.add(prompt, one_token, b"stored", retention=Retention("", 0, new=retained))
    client.finish_all()
    client.core.tiers.transfers.flush()
    for _ in range(client.core.info.tier_sizes.device // length + 1):
        client.add(client.random_prompt(length), one_token)
        client.finish_all()
    request = client.add(prompt, _GREEDY, b"stored")
    client.finish_all()
    return client.logprobs[request], client.finished[request].reused_tokens
