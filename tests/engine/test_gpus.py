"""What is chosen and said on machines with a GPU, which is a stand-in here."""

import pytest
import torch

from harness.checkpoints import write_checkpoint
from saltgate.engine import ModelError
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices import gpus
from saltgate.engine.devices.placement import Placement
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.loading.source import ModelSource

AUTO = EngineConfig(model="any")
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020)."


@pytest.fixture
def gpu(monkeypatch):
    def plug_in(capability):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)

    return plug_in


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """The folder that stands for both its PCI bus and its programs. Torch finds no GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "pci/0").mkdir(parents=True)
    (tmp_path / "pci/0/vendor").write_text("0x8086\n")
    (tmp_path / "pci/0/class").write_text("0x030200\n")
    monkeypatch.setattr(gpus, "_PCI_DEVICES", tmp_path / "pci")
    return tmp_path


@pytest.mark.parametrize(
    ("family", "capability", "dtype"),
    [
        ("llama", (8, 0), torch.bfloat16),
        ("gemma3_text", (9, 0), torch.bfloat16),
        ("llama", (7, 5), torch.float16),
        ("gemma3_text", (7, 5), torch.float32),
    ],
)
def test_a_float32_checkpoint_gets_a_type_that_it_does_not_overflow(gpu, tmp_path, family, capability, dtype):
    config = EngineConfig(model=str(write_checkpoint(tmp_path, family=family)))
    gpu(capability)
    source = ModelSource(config, Kernels())
    assert (source.plan.dtype, source.placement.dtype) == ("float32", dtype)


def test_a_machine_without_a_gpu_says_nothing_of_one(machine):
    assert "GPU" not in Placement.choose(AUTO, "bfloat16").describe()


@pytest.mark.parametrize("sign", ["on the bus", "listed by its driver"])
@pytest.mark.parametrize(("cuda", "cause"), [(None, "is built without CUDA"), ("13.0", OLD_DRIVER)])
def test_a_gpu_that_torch_cannot_use_is_named_with_the_cause(
    machine, monkeypatch, run, tiny_model, sign, cuda, cause
):
    def refuse():
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    if sign == "on the bus":
        (machine / "pci/0/vendor").write_text("0x10de\n")
    else:
        (machine / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA L4'\n")
        (machine / "nvidia-smi").chmod(0o755)
    assert cause in Placement.choose(AUTO, "bfloat16").describe()
    assert cause not in Placement.choose(EngineConfig(model="any", device="cpu"), "bfloat16").describe()
    with pytest.raises(ModelError, match="the GPU cannot be used") as refusal:
        Placement.choose(EngineConfig(model="any", device="cuda"), "bfloat16")
    assert cause in str(refusal.value)
    [line] = [one for one in run(f"doctor --port 0 --model {tiny_model}").output.splitlines() if cause in one]
    assert line.startswith("warn")


def test_a_gpu_that_is_older_than_torchs_build_is_named(gpu):
    gpu((6, 1))
    assert "compute capability 6.1" in Placement.choose(AUTO, "bfloat16").describe()


def test_without_a_compiler_triton_is_passed_over_with_the_cause(machine, gpu, monkeypatch, run, tiny_model):
    pytest.importorskip("triton")
    gpu((9, 0))
    monkeypatch.delenv("CC", raising=False)
    cause = "Triton needs a C compiler, and finds no gcc or clang"
    assert cause in Placement.choose(AUTO, "bfloat16").kernels.description
    with pytest.raises(ModelError, match=cause):
        Placement.choose(EngineConfig(model="any", kernels="triton"), "bfloat16")
    [line] = [one for one in run(f"doctor --port 0 --model {tiny_model}").output.splitlines() if cause in one]
    assert line.startswith("warn")
