"""What is chosen and said on machines with a GPU, which is a stand-in here."""

import re
from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
import torch

from harness.checkpoints import write_checkpoint
from saltgate.engine import ModelError
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices import gpus
from saltgate.engine.devices.copies import CopyStream
from saltgate.engine.devices.placement import Placement
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.runtime import pages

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


@pytest.mark.parametrize(
    ("cuda", "driver", "cause"),
    [
        ("13.0", "570.86.15", "its driver is 570.86.15, and torch .* needs 580 or later for CUDA 13.0"),
        ("12.8", "470.57", "needs 525 or later"),
        ("13.0", "580.65.06", "torch cannot start CUDA 13.0: it is busy"),
    ],
)
def test_doctor_names_the_driver_that_torch_needs(machine, monkeypatch, run, tiny_model, cuda, driver, cause):
    def refuse():
        raise RuntimeError("it is busy")

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    (machine / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}\necho {driver}\n")
    (machine / "nvidia-smi").chmod(0o755)
    assert re.search(f"^warn.*{cause}", run(f"doctor --port 0 --model {tiny_model}").output, re.MULTILINE)


def test_the_docs_name_the_driver_of_the_locked_cuda(pytestconfig):
    [major] = re.findall(
        r"^cuda-toolkit==(\d+)", (pytestconfig.rootpath / "constraints.txt").read_text(), re.MULTILINE
    )
    stated = f"CUDA {major}, which needs NVIDIA's driver {gpus._OLDEST_DRIVERS[major]} or later"
    for page in ("engine", "deploying"):
        assert stated in " ".join((pytestconfig.rootpath / f"docs/{page}.md").read_text().split())


def test_pages_move_pinned_on_their_own_stream_after_the_queued_steps(monkeypatch):
    cuda, cache, empty = MagicMock(), torch.arange(12, dtype=torch.uint8).view(3, 4), torch.empty
    for name in ("current_stream", "Stream", "stream", "Event"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(pages, "CopyStream", lambda _: CopyStream(torch.device("cuda")))
    device_pages, pinned = pages.DevicePages([[cache]], 3), []
    monkeypatch.setattr(
        torch, "empty", lambda *size, pin_memory, **more: pinned.append(pin_memory) or empty(*size, **more)
    )
    own, compute, seen = cuda.Stream.return_value, cuda.current_stream.return_value, []

    def note(name):
        return lambda *given: seen.append((name, *given[:1], int(cache[0, 0])))

    @contextmanager
    def on(stream):
        note("on")(stream)
        yield
        note("off")()

    own.wait_stream.side_effect, cuda.stream.side_effect = note("wait for"), on
    own.record_event.return_value.synchronize.side_effect = note("done")
    device_pages.write([0], device_pages.read([2]))
    reading = [("wait for", compute, 0), ("on", own, 0), ("off", 0), ("done", 0)]
    assert seen == [*reading, ("wait for", compute, 0), ("on", own, 0), ("off", 8), ("done", 8)]
    assert pinned == [True, True]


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
