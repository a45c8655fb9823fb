"""Small models in the formats that their families are published in, against `transformers`."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from harness.checkpoints import edit_json, write_checkpoint
from harness.matrices import to_mxfp4
from saltgate.engine import LLM
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices import placement
from saltgate.engine.devices.quantization import weight_formats
from saltgate.engine.formats.fp8 import FP8, FP8_MAX
from saltgate.engine.loading.source import ModelSource
from tests.support.engines import all_logits

TOKENS = list(b"Salt is a mineral that is made of sodium chloride.")
SETTINGS = {"device": "cpu", "threads": 1, "kv_cache_tokens": 64}


def in_blocks(name, weight):
    """The tensors that a matrix is published as, and what they stand for. `None` if it is left as it is."""
    if not name.endswith(("_proj.weight", "_mqa.weight")):
        return None
    rows, columns = weight.shape
    whole = functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
    scales = functional.max_pool2d(whole.abs()[None], 128)[0] / FP8_MAX
    scales *= 1 + 3 * torch.rand_like(scales)  # so that neighbours differ
    values = (whole / torch.kron(scales, torch.ones(128, 128))).to(FP8)
    dense = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    return {name: values[:rows, :columns].contiguous(), f"{name}_scale_inv": scales}, dense[:rows, :columns]


def in_mxfp4(name, stack):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    count, _, outputs = stack.shape
    values, exponents = to_mxfp4(stack.mT.flatten(0, 1))
    blocks, scales = values.view(count, outputs, -1, 16), exponents.view(count, outputs, -1)
    dense = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, dense


BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
MODELS = {  # how it is quantized, its settings, and the description of its weights on a CPU
    "qwen3_moe": (in_blocks, BLOCKS, {"moe_intermediate_size": 160, "num_experts": 4}, "block-fp8 weights"),
    "deepseek_v3": (in_blocks, BLOCKS, {"kv_lora_rank": 160, "q_lora_rank": 144}, "block-fp8 weights"),
    "gpt_oss": (
        in_mxfp4,
        {"quant_method": "mxfp4"},
        {"intermediate_size": 96},
        "mxfp4 experts, other weights in int8",
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family, tmp_path_factory):
    """The published checkpoint, and the logits that `transformers` gives with its weights dequantized."""
    quantize, declaration, own, _ = MODELS[family]
    folder = tmp_path_factory.mktemp(family)
    dense = write_checkpoint(folder / "dense", family=family, hidden_size=160, initializer_range=0.05, **own)
    published, matrices, tensors = shutil.copytree(dense, folder / "published"), {}, {}
    for name, tensor in load_file(published / "model.safetensors").items():
        parts, matrix = quantize(name, tensor) or ({name: tensor}, tensor)
        matrices[name] = matrix.clone(memory_format=torch.contiguous_format)
        tensors |= {part: one.clone() for part, one in parts.items()}
    save_file(matrices, dense / "model.safetensors", {"format": "pt"})
    save_file(tensors, published / "model.safetensors")
    edit_json(published / "config.json", quantization_config=declaration)
    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(dense, attn_implementation="eager")
        return published, oracle(torch.tensor([TOKENS])).logits[0]


@pytest.fixture
def with_a_gpus_formats(monkeypatch):
    """There, what the publisher left unquantized stays so."""
    monkeypatch.setattr(
        placement, "weight_formats", lambda *given, is_gpu: weight_formats(*given, is_gpu=True)
    )


def errors_of(llm, expected):
    """Each token's, relative to its logits."""
    logits = all_logits(llm, TOKENS)
    expected = expected[:, : logits.shape[1]]
    return (logits - expected).norm(dim=1) / expected.norm(dim=1)


def test_it_gives_the_logits_of_its_dequantized_weights(model, with_a_gpus_formats):
    published, expected = model
    assert errors_of(LLM(published, kernels="reference", **SETTINGS), expected).max() < 1e-4


def test_its_plan_has_the_size_of_its_file(model, with_a_gpus_formats):
    source = ModelSource(EngineConfig(model=str(model[0]), **SETTINGS))
    planned = source.plan.weight_bytes(source.placement.quantization, 4, source.placement.published)
    file = model[0] / "model.safetensors"
    dequantized = sum(
        one.numel() for name, one in load_file(file).items() if name.endswith("kv_b_proj.weight")
    )
    assert planned == pytest.approx(file.stat().st_size + 3 * dequantized, rel=0.03)


def test_offloading_changes_no_logit(model, tmp_path):
    resident, offloaded = (
        LLM(model[0], weights_dir=str(tmp_path), cpu_offload_gb=size, **SETTINGS) for size in (0, 2e-4)
    )
    assert "offloaded" in offloaded.description
    assert torch.equal(all_logits(offloaded, TOKENS), all_logits(resident, TOKENS))


def test_a_cpu_keeps_it_apart_from_the_int8_that_can_be_asked_for(family, model, tmp_path):
    published, expected = model
    fresh = LLM(published, weights_dir=str(tmp_path / "fresh"), **SETTINGS)
    converted = LLM(published, quantization="int8", weights_dir=str(tmp_path), **SETTINGS)
    after = LLM(published, weights_dir=str(tmp_path), **SETTINGS)
    assert MODELS[family][3] in after.description
    assert "int8 weights" in converted.description
    assert after._core._opener._identity != converted._core._opener._identity  # which names cached blocks
    assert torch.equal(errors := errors_of(after, expected), errors_of(fresh, expected))
    assert errors.median() < 0.04  # rounding to int8 sends a few tokens to other experts
    assert errors_of(converted, expected).median() < 0.06
