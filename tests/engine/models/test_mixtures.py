"""Mixtures of experts as they are published, split among ranks, and replayed."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.checkpoints import edit_json, tiny_settings, write_checkpoint
from saltgate.engine import LLM, ModelError, SamplingParams
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.models.families import read_plan
from saltgate.engine.weights import tensors
from tests.engine.distributed import test_shards
from tests.engine.models.test_families import MOST_ERROR, TOKENS, error_of, expected_logits, oracle

SETTINGS = {"glm4_moe": {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}, "qwen3_5_moe_text": {}}


@pytest.fixture(scope="module", params=SETTINGS)
def folder(request, tmp_path_factory):
    family = request.param
    return write_checkpoint(tmp_path_factory.mktemp(family), family=family, **SETTINGS[family])


def stacked(folder):
    """The checkpoint's tensors, with each layer's experts in two stacks."""
    return {name: one.contiguous() for name, one in oracle(folder).state_dict().items()}


def one_by_one(folder):
    apart = {}
    for name, tensor in stacked(folder).items():
        module, _, stack = name.rpartition(".")
        if not module.endswith(".experts"):
            apart[name] = tensor
            continue
        matrices = ["down"] if stack == "down_proj" else ["gate", "up"]
        for index, expert in enumerate(tensor):
            for matrix, part in zip(matrices, expert.chunk(len(matrices)), strict=True):
                apart[f"{module}.{index}.{matrix}_proj.weight"] = part.clone()
    return apart


def copy_with(folder, target, weights):
    for file in folder.glob("*.json"):
        (target / file.name).write_text(file.read_text())
    save_file(weights, target / "model.safetensors")
    return target


@pytest.mark.parametrize("layout", [stacked, one_by_one])
def test_either_layout_loads_and_layers_that_predict_further_tokens_are_ignored(folder, tmp_path, layout):
    predicting = {f"{layer}.mlp.gate.weight": torch.ones(3) for layer in ("model.layers.2", "mtp.layers.0")}
    copy_with(folder, tmp_path, layout(folder) | predicting)
    edit_json(
        tmp_path / "config.json", num_nextn_predict_layers=1, mtp_num_hidden_layers=1, mlp_only_layers=[]
    )
    assert error_of(tmp_path, expected_logits(oracle(folder), TOKENS)) < MOST_ERROR


@pytest.mark.parametrize("inner", [32, 64], ids=["square up", "square down"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_square_stack_lies_as_the_other_does(tmp_path, inner, is_transposed):
    folder = write_checkpoint(
        tmp_path / "original", family="qwen3_moe", moe_intermediate_size=inner, norm_topk_prob=True
    )
    weights = {
        name: one.mT.contiguous() if is_transposed and ".experts." in name else one
        for name, one in stacked(folder).items()
    }
    edit_json(copy_with(folder, tmp_path, weights) / "config.json", model_type="qwen3_vl_moe_text")
    assert error_of(tmp_path, expected_logits(oracle(folder), TOKENS)) < MOST_ERROR


@pytest.mark.own_network
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_give_the_single_engines_logits(folder, ranks):
    assert test_shards.error_of(folder, ranks, **test_shards.EXACT) < 1e-5


def test_steps_are_replayed_and_do_not_depend_on_the_batch(folder):
    settings = {"device": "cpu", "dtype": "bfloat16"}
    sampling = SamplingParams(max_tokens=10, seed=1, ignore_eos=True, logprobs=3)
    alone, crowded = (
        LLM(folder, threads=1, **settings),
        LLM(folder, threads=3, max_num_batched_tokens=13, **settings),
    )
    [wanted], [_, actual] = alone.generate([TOKENS], sampling), crowded.generate(["a", TOKENS], sampling)
    assert actual.choices[0].logprobs == wanted.choices[0].logprobs
    assert alone._core._runner._graphs._by_size


def test_corrections_that_bfloat16_cannot_tell_apart_still_decide(tmp_path):
    """As in published checkpoints, they share a large offset, which changes no choice."""
    folder = write_checkpoint(tmp_path / "original", family="glm4_moe")
    weights, name = load_file(folder / "model.safetensors"), "model.layers.1.mlp.gate.e_score_correction_bias"
    weights[name] += 32  # where bfloat16 has only quarters
    sampling = SamplingParams(max_tokens=3, seed=1, ignore_eos=True, logprobs=3)
    original, shifted = (
        LLM(one, dtype="bfloat16").generate([TOKENS[:5]], sampling)[0].choices[0].logprobs
        for one in (folder, copy_with(folder, tmp_path, weights))
    )
    assert shifted == original


@pytest.mark.parametrize(("most_bytes", "opened"), [(2**20, 1), (40_000, 3)])
def test_a_file_stays_open_until_so_much_is_read(tmp_path, monkeypatch, most_bytes, opened):
    save_file({"up": torch.ones(8, 64, 64)}, tmp_path / "model.safetensors")
    stack, paths, safe_open = tensors.Tensors(Checkpoint(tmp_path)), [], tensors.safe_open
    monkeypatch.setattr(tensors, "_MOST_MAPPED_BYTES", most_bytes)
    monkeypatch.setattr(tensors, "safe_open", lambda path, kind: paths.append(path) or safe_open(path, kind))
    experts = [stack.read(f"up[{index}].weight", (64, 64)) for index in range(8)]
    assert len(paths) == opened
    assert all(one.all() for one in experts)


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("glm4_moe", {"n_group": 5}, "n_group must divide the experts"),
        ("glm4_moe", {"n_group": 12, "topk_group": 3}, "groups of two or more"),
        ("glm4_moe", {"n_group": 2, "topk_group": 3}, "topk_group is more than n_group"),
        ("glm4_moe", {"n_group": 6}, "more than the experts in topk_group groups"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_routing_that_cannot_be_honoured_is_refused_by_name(tmp_path, family, change, cause):
    (tmp_path / "config.json").write_text(json.dumps(tiny_settings(family, model_type=family, **change)))
    with pytest.raises(ModelError, match=cause):
        read_plan(Checkpoint(tmp_path))
