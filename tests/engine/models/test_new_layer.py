"""A kind of layer that is defined in one file, `short_convolution.py`, is run, sized, sharded and cached."""

import json
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from transformers import AutoModelForCausalLM

from harness.checkpoints import FAMILIES, edit_json, write_checkpoint
from saltgate.engine import LLM, ModelError, SamplingParams
from saltgate.engine.config import EngineConfig, TierConfig
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.messages import Generate, RetainedRange, Retention
from saltgate.engine.models import families
from tests.engine.distributed.test_shards import Ranks
from tests.engine.models.short_convolution import ConvolvingLlama
from tests.support.engines import all_logits

HIDDEN, CHANNELS, TAPS = 64, 66, 3
TOKENS = torch.randint(256, (60,), generator=torch.Generator().manual_seed(0)).tolist()
EXACT = {"quantization": "none", "dtype": "float32"}
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
SIZING = """
import json, pathlib, sys
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.formats.sizes import KVFormats
from saltgate.engine.models.families import FAMILIES, read_plan
from tests.engine.models.short_convolution import ConvolvingLlama

FAMILIES["convolving"] = ConvolvingLlama
plan = read_plan(Checkpoint(pathlib.Path(sys.argv[1])))
plan.check_splits(2)
pages = plan.page_bytes(16, KVFormats("float32", "float32"))
print(json.dumps([plan.weight_bytes("none", 4), pages, "torch" in sys.modules]))
"""


class OracleConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_proj = nn.Linear(HIDDEN, CHANNELS, bias=False)
        self.conv = nn.Conv1d(CHANNELS, CHANNELS, TAPS, padding=TAPS - 1, groups=CHANNELS, bias=False)
        self.out_proj = nn.Linear(CHANNELS, HIDDEN, bias=False)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, hidden_states, **_):
        convolved = self.conv(self.in_proj(hidden_states).mT)[..., : 1 - TAPS].mT
        return self.out_proj(nn.functional.silu(convolved)), None


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "convolving", ConvolvingLlama)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("convolving")


@pytest.fixture(scope="module", autouse=True)
def oracle(folder):
    """A Llama of transformers' with a convolution for its first attention, which is saved in `folder`."""
    model = AutoModelForCausalLM.from_pretrained(write_checkpoint(folder))
    model.model.layers[0].self_attn = OracleConvolution()
    (folder / "model.safetensors").unlink()  # the model still maps it
    save_model(model, folder / "model.safetensors")
    edit_json(folder / "config.json", model_type="convolving", conv_channels=CHANNELS, conv_taps=TAPS)
    return model.requires_grad_(False)


def logits_of(oracle, tokens):
    return oracle(torch.tensor([tokens]), use_cache=False).logits[0]


def assert_greedy(oracle, completion):
    prompt, reply = completion.prompt_token_ids, completion.choices[0].token_ids
    assert logits_of(oracle, prompt + reply)[len(prompt) - 1 : -1, :260].argmax(-1).tolist() == reply


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_it_gives_the_oracles_logits_in_chunks(folder, oracle, kernels):
    logits = all_logits(LLM(folder, kernels=kernels, **EXACT), TOKENS, chunk_size=7)
    torch.testing.assert_close(logits, logits_of(oracle, TOKENS), atol=1e-3, rtol=0)


def test_it_is_checked_and_sized_without_torch(folder, oracle, pytestconfig):
    printed = subprocess.check_output([sys.executable, "-c", SIZING, folder], cwd=pytestconfig.rootpath)
    weight_bytes, page_bytes, has_torch = json.loads(printed)
    assert not has_torch
    assert weight_bytes == sum(one.nbytes for one in oracle.parameters() if one.dim() == 2)
    assert page_bytes["state"] == (TAPS - 1) * CHANNELS * 4
    allocated = LLM(folder, **EXACT)._core._runner.pages
    assert list(page_bytes.values()) == [pages.block_bytes for pages in allocated]


def test_it_resumes_from_the_device_and_from_disk(folder, oracle, tmp_path):
    def start():
        return LLM(folder, tiers=TierConfig(disk_tokens=None, folder=str(tmp_path)), **EXACT)

    first, until_ms = start(), int(time.time() + 3600) * 1000
    ranges = [RetainedRange(0, 32, until_ms), RetainedRange(32, 32, until_ms)]
    first._core.add(Generate("", TOKENS, GREEDY, b"", retention=Retention("owner", 0, new=ranges)))
    while first._core.request_count:
        first._core.step()
    first._core.tiers.transfers.flush()
    completions = [llm.generate([TOKENS], GREEDY)[0] for llm in (first, start())]
    assert [one.reused_tokens for one in completions] == [48, 32]
    for completion in completions:
        assert_greedy(oracle, completion)


@pytest.mark.own_network
def test_it_is_sharded_as_it_says(folder, oracle):
    logits = Ranks(folder, 2, **EXACT).logits(TOKENS)
    torch.testing.assert_close(logits, logits_of(oracle, TOKENS), atol=1e-3, rtol=0)
    with pytest.raises(ModelError, match=r"66 channels do not divide by that; this model can have 1, 2$"):
        Ranks(folder, 4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_pages_are_as_large_as_its_plan_says(tmp_path, family):
    model = str(write_checkpoint(tmp_path, family=family))
    for keys, values in (("auto", "auto"), ("int8", "int4")):
        settings = {"key_cache_dtype": keys, "value_cache_dtype": values, "quantization": "none"}
        source = ModelSource(EngineConfig(model=model, dtype="bfloat16", max_model_len=16, **settings))
        pages = source.runner_for(source.load(), sequences=1).pages
        declared = source.plan.page_bytes(16, source.placement.kv_formats).values()
        assert [one.block_bytes for one in pages] == [
            size or 1 for size in declared
        ]  # an unused kind has a byte
