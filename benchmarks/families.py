"""An expert model's decode beside its active weights, and a hybrid model's warm first token beside cold.

The weights are random, in the proportions of published models. Exits 1 if a target is missed.
"""

import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
import httpx

from benchmarks import servers
from benchmarks.first_tokens import ask
from harness.checkpoints import write_checkpoint
from harness.programs import wait_for
from saltgate.engine import LLM, SamplingParams
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.models.families import read_plan

MOST_OVER_DENSE = 1.25
LEAST_SOONER = 10
PREFIX_TOKENS = 2048

_DECODED = 200
_USUAL: dict[str, Any] = {"initializer_range": 0.02, "dtype": "bfloat16", "max_position_embeddings": 4096}
# Qwen3-30B-A3B at half its width, and with 6 of its 48 layers.
_TRUNK: dict[str, Any] = _USUAL | {
    "hidden_size": 1024,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "head_dim": 128,
}
_EXPERT = 384
_DENSE, _SPARSEST = "dense, as wide as 8 experts", "8 of 128 experts"
_DECODERS: dict[str, dict[str, Any]] = {
    _DENSE: {"family": "qwen3", "intermediate_size": 8 * _EXPERT},
    **{
        f"{chosen} of {count} experts": {
            "family": "qwen3_moe",
            "moe_intermediate_size": _EXPERT,
            "num_experts": count,
            "num_experts_per_tok": chosen,
        }
        for chosen, count in ((8, 16), (8, 128), (32, 128))
    },
}
# Qwen3.5-0.8B, but for its vocabulary.
_HYBRID: dict[str, Any] = {
    "family": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "head_dim": 256,
    "layer_types": None,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_SYSTEM_TOKENS = 9  # before the text, which has a token for each letter


def experts(scratch: Path, rounds: int) -> bool:
    folders = {name: write_checkpoint(scratch / name, **_TRUNK | own) for name, own in _DECODERS.items()}
    settings = {"speculative": "off", "kv_cache_tokens": 1024, "weights_dir": str(scratch / "weights")}
    models = {name: LLM(folder, **settings) for name, folder in folders.items()}
    times = defaultdict(list)
    for seed in range(rounds + 1):
        for name, llm in models.items():
            began = time.perf_counter()
            llm.generate([[seed]], SamplingParams(max_tokens=_DECODED, ignore_eos=True, seed=seed))
            times[name].append((time.perf_counter() - began) / _DECODED)
    medians = {name: statistics.median(own[1:]) for name, own in times.items()}  # the first warms up
    print(models[_DENSE].description)
    for name, folder in folders.items():
        plan = read_plan(Checkpoint(folder))
        print(
            f"{name:28} {plan.weight_bytes('int8', 2) / 1e6:5.0f} MB, "
            f"{plan.active_weights / 1e6:4.0f} active: "
            f"{1000 * medians[name]:5.1f} ms a token, {medians[name] / medians[_DENSE]:.2f} of dense"
        )
    return medians[_SPARSEST] / medians[_DENSE] <= MOST_OVER_DENSE


def hybrid(scratch: Path, rounds: int) -> bool:
    model = str(write_checkpoint(scratch / "hybrid", **_USUAL | _HYBRID))
    chance, client = random.Random(0), httpx.Client(timeout=600, trust_env=False)
    prefixes = ["".join(chance.choices("saltgate ", k=PREFIX_TOKENS - _SYSTEM_TOKENS)) for _ in range(rounds)]
    with servers.saltgate(scratch, "--model", model) as server:
        tenant = server.new_tenant()[1]
        answers = {"cold": [ask(client, tenant, model, prefix, "Why?") for prefix in prefixes]}
        wait_for(lambda: server.admin("GET", "/cache")["data"][0]["used"]["disk"] > rounds * PREFIX_TOKENS)
        answers["warm"] = [ask(client, tenant, model, prefix, "How?") for prefix in prefixes]
    with servers.saltgate(scratch, "--model", model) as server:
        tenant = servers.Endpoint(server.url, tenant.key)
        answers["after a restart"] = [ask(client, tenant, model, prefix, "Why?") for prefix in prefixes]
    medians = {name: statistics.median(one.seconds for one in own) for name, own in answers.items()}
    for name, own in answers.items():
        for answer, cold in zip(own, answers["cold"], strict=True):
            expected = (0, 0, PREFIX_TOKENS) if answer is cold else (PREFIX_TOKENS, PREFIX_TOKENS, 0)
            is_alike = name == "warm" or answer.choices == cold.choices  # a repeat would reuse more
            if (answer.read, answer.reused, answer.written) != expected or not is_alike:
                raise SystemExit(f"{name} gave {answer}, after {cold}")
        print(
            f"{name:16} {1000 * medians[name]:6.0f} ms, {medians['cold'] / medians[name]:5.1f} times sooner"
        )
    return medians["cold"] / medians["warm"] >= LEAST_SOONER


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1, 50), default=3, show_default=True)
def main(rounds: int) -> None:
    are_met = []
    for part in (experts, hybrid):
        with tempfile.TemporaryDirectory() as scratch:
            are_met.append(part(Path(scratch), rounds))
    raise SystemExit(not all(are_met))


if __name__ == "__main__":
    main()
