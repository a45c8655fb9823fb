"""A model that will not fit is refused before its weights are fetched, and the advice holds."""

import json
import re
import shutil
from contextlib import suppress
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from harness.checkpoints import write_checkpoint
from harness.encoders import write_embedder
from saltgate.engine import LLM, Encoder, ModelError, SamplingParams, evaluation
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices import machine
from saltgate.engine.fit.check import Fit, check_fit, fits_together
from saltgate.engine.fit.host import Gpus, Host
from saltgate.engine.fit.model import PlannedModel
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.offloading import memory
from saltgate.engine.process.downloads import download
from tests.support.hub import NEW, files_in, running_hub, weights_asked_of

GB = 10**9
LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "torch_dtype": "bfloat16",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its weights outweigh the cache with which int4 is calibrated."""
    sizes = {"intermediate_size": 256, "num_key_value_heads": 1, "num_local_experts": 16}
    folder = tmp_path_factory.mktemp("mixtral")
    return write_checkpoint(folder, family="mixtral", max_position_embeddings=32, shard_size="4MB", **sizes)


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    with running_hub(tmp_path / "hub", monkeypatch) as hub:
        hub.commits[NEW] = files_in(model)
        yield hub


@pytest.fixture
def large(hub):
    """The hub, with a config of 70 billion weights."""
    hub.commits[NEW]["config.json"] = json.dumps(LLAMA_70B).encode()
    hub.commits[NEW]["model.safetensors.index.json"] = b'{"metadata": {"total_size": 141107412992}}'
    return hub


@pytest.fixture
def ram(monkeypatch):
    """Sets the free RAM. Loading a model takes from it what its weights are reckoned at."""
    free = [0]

    def load(source, *arguments, load=ModelSource.load):
        formats = source.placement.quantization, source.placement.dtype.itemsize
        free[0] -= source.plan.weight_bytes(*formats) - int(source.offloaded_bytes)
        return load(source, *arguments)

    monkeypatch.setattr(machine, "free_memory", lambda: free[0])
    monkeypatch.setattr(ModelSource, "load", load)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [])  # as the tests' folder may be a tmpfs
    return lambda count: free.__setitem__(0, count)


@pytest.fixture
def disk(monkeypatch):
    return lambda count: monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=count))


def refusal_of(start, *arguments, **settings):
    with pytest.raises(ModelError) as refusal:
        start(*arguments, **settings)
    assert "\n" not in str(refusal.value)
    return str(refusal.value)


def advice_in(refusal):
    """Each remedy, as settings."""
    remedies = refusal.partition("it would fit with ")[2].partition(";")[0].split(", or with ")
    return [
        {flag.replace("-", "_"): _value(text) for flag, text in re.findall(r"--(\S+) ([\w.-]+)", one)}
        for one in remedies
    ]


def _value(text):
    with suppress(ValueError):
        return json.loads(text)
    return text


@pytest.mark.parametrize(
    ("free", "settings", "advised"),
    [
        (4_000_000, {"quantization": "none"}, ["quantization", "cpu_offload_gb"]),
        (1_500_000, {}, ["quantization", "cpu_offload_gb"]),
        (3_000_000, {"kv_cache_tokens": 20_000}, ["quantization", "cpu_offload_gb", "kv_cache_tokens"]),
    ],
)
def test_each_piece_of_advice_lets_the_model_start(hub, ram, tmp_path, free, settings, advised):
    settings = settings | {"device": "cpu", "threads": 1, "weights_dir": str(tmp_path / "weights")}
    ram(free)
    refusal = refusal_of(LLM, "team/model", **settings)
    assert (weights_asked_of(hub), [name for [name] in advice_in(refusal)]) == ([], advised)
    for change in advice_in(refusal):
        ram(free)
        [completion] = LLM("team/model", **settings | change).generate([[1]], SamplingParams(max_tokens=1))
        assert len(completion.choices[0].token_ids) == 1


def test_the_longest_context_that_fits_is_advised(tiny_model, ram):
    settings = {"device": "cpu", "quantization": "none", "max_model_len": 2048}
    ram(2_000_000)
    change = advice_in(refusal_of(LLM, tiny_model, **settings))[-1]
    assert change == {"max_model_len": 1280}
    assert "context 1,280 tokens" in LLM(tiny_model, **settings | change).description


def test_the_refusal_says_how_much_is_missing_and_for_what(large, ram, disk):
    ram(64 * GB), disk(1000 * GB)
    assert refusal_of(LLM, "team/model", device="cpu", kv_cache_dtype="none", max_model_len=8192) == (
        "team/model does not fit: it needs 77.0 GB of RAM (71.6 GB for int8 weights, 2.7 GB for a KV cache "
        "of 8,192 tokens, 2.7 GB that the cache leaves free) and 64.0 GB is free, so 13.0 GB is missing; "
        "it would fit with --quantization int4, or with --cpu-offload-gb 16"
    )


def test_the_download_needs_disk_and_of_quantized_weights_only_int4_does(large, ram, disk):
    ram(100 * GB), disk(140 * GB)
    refusal = refusal_of(LLM, "team/model", device="cpu")
    assert "(141.1 GB for the download, 69.5 GB for quantized weights) and 140.0 GB is free" in refusal
    assert refusal.endswith(
        "70.6 GB is missing; make room on that disk, or put HF_HOME or --weights-dir on another"
    )
    disk(150 * GB)
    check_fit(EngineConfig(model="team/model", device="cpu"))
    assert "make room on that disk" in refusal_of(LLM, "team/model", device="cpu", quantization="int4")


def test_offloaded_weights_need_disk_at_every_start(model, disk, tmp_path):
    settings = {"device": "cpu", "cpu_offload_gb": 0.0001, "weights_dir": str(tmp_path)}
    LLM(model, **settings)
    disk(1_000_000)
    assert "(1.6 MB for offloaded weights) and 1.0 MB is free" in refusal_of(LLM, model, **settings)


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [("unwritable", "cannot be written"), ("tmpfs", "--weights-dir is a tmpfs"), ("macOS", "needs Linux")],
)
def test_offloading_that_cannot_work_is_neither_advised_nor_tried(
    hub, ram, tmp_path, monkeypatch, obstacle, cause
):
    folder = tmp_path / "weights"
    if obstacle == "unwritable":
        folder.touch()
    elif obstacle == "tmpfs":
        mounts = [SimpleNamespace(mountpoint=one, fstype="tmpfs") for one in folder.parents]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    else:
        monkeypatch.setattr(memory, "sys", SimpleNamespace(platform="darwin"))
    settings = {"device": "cpu", "weights_dir": str(folder)}
    ram(1_500_000)
    assert "--cpu-offload-gb" not in refusal_of(LLM, "team/model", **settings)
    assert cause in refusal_of(LLM, "team/model", cpu_offload_gb=0.001, **settings)
    assert weights_asked_of(hub) == []


def test_a_model_that_is_here_starts_on_a_full_disk(model, disk):
    disk(0)
    assert "int8 weights" in LLM(model, device="cpu").description


@pytest.mark.parametrize(
    ("gpus", "ram", "advice"),
    [
        (
            Gpus(8, 80 * GB, 79 * GB),
            0,
            "int4, or with --tensor-parallel-size 4, or with --pipeline-parallel-size 3",
        ),
        (Gpus(3, 80 * GB, 79 * GB), 100, "--pipeline-parallel-size 3, or with --cpu-offload-gb 69"),
        (
            Gpus(2, 24 * GB, 23 * GB),
            0,
            "size 2 --pipeline-parallel-size 5 on a Ray cluster of 5 hosts like this one",
        ),
        (Gpus(1, 24 * GB, 23 * GB), 64, "int8 --cpu-offload-gb 48, or with --pipeline-parallel-size 8 on"),
        (Gpus(2, 24 * GB, 23 * GB), 200, "with --tensor-parallel-size 2 --cpu-offload-gb 49, or with"),
    ],
)
def test_on_gpus_it_advises_a_split_that_the_host_has_the_devices_for(large, disk, gpus, ram, advice):
    disk(1000 * GB)
    config = EngineConfig(model="team/model", device="cpu", quantization="none")
    model, host = PlannedModel.of(config), Host(ram * GB, gpus)
    refusal = Fit(model, host).refusal()
    assert advice in refusal
    for change in advice_in(refusal):
        changed = PlannedModel.of(msgspec.structs.replace(config, **change))
        count = change.get("pipeline_parallel_size", 1)
        stages = range(count) if count > gpus.count else [None]
        assert [Fit(changed, host, stage).refusal() for stage in stages] == [None] * len(stages)


def test_a_pipeline_needs_a_gpu_for_each_rank_of_each_stage(large):
    config = EngineConfig(model="team/model", device="cpu", tensor_parallel_size=2, pipeline_parallel_size=2)
    host = Host(0, Gpus(3, 80 * GB, 79 * GB))
    assert "takes 4 GPUs, but torch finds only 3" in refusal_of(Fit, PlannedModel.of(config), host)


def test_an_estimate_for_a_step_refuses_only_what_is_yet_to_be_downloaded(hub, model):
    for source, is_refused in (("team/model", True), (str(model), False)):
        planned = PlannedModel.of(EngineConfig(model=source, device="cpu"))
        needed = Fit(planned, Host(0, Gpus(1, GB, GB))).needs[0].total
        assert bool(Fit(planned, Host(0, Gpus(1, GB, needed - 1))).refusal(advises=False)) == is_refused


def test_models_that_fit_alone_may_not_fit_together(large, ram, disk):
    ram(100 * GB), disk(1000 * GB)
    alone = Fit.here(PlannedModel.of(EngineConfig(model="team/model", device="cpu")))
    assert [fit.refusal() for fit in fits_together([alone])] == [None]
    assert "71.8 GB for the other models" in fits_together([alone, alone])[0].refusal()


def test_a_draft_model_is_counted_and_checked_before_it_is_fetched(hub, tiny_model, ram):
    ram(1_500_000)
    assert "1.7 MB for the draft model" in refusal_of(LLM, tiny_model, device="cpu", draft_model="team/model")
    assert weights_asked_of(hub) == []


def test_an_embedding_model_and_an_evaluation_are_refused_before_a_download(hub, ram, tmp_path):
    config = EngineConfig(model="team/model@v1", device="cpu")
    hub.commits[hub.refs["v1"]], hub.commits[NEW] = (
        hub.commits[NEW],
        files_in(write_embedder(tmp_path / "own")),
    )
    ram(1000)
    assert "for int8 weights) and 1.0 kB is free" in refusal_of(Encoder, "team/model", device="cpu")
    windows = evaluation.windows_of(config, "Some text", 16, 16)
    refusal = refusal_of(evaluation.ModelComparison, config, windows, print)
    assert ("for float32 weights" in refusal, refusal.endswith("is missing")) == (True, True)
    assert weights_asked_of(hub) == []


def test_a_supervisor_asks_another_process_before_it_downloads(hub):
    config = EngineConfig(model="team/model", device="cpu", kv_cache_tokens=10**12)
    assert "it would fit with --kv-cache-tokens" in refusal_of(download, [config])
    assert weights_asked_of(hub) == []
