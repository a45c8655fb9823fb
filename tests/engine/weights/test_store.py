import shutil
from pathlib import Path

import pytest
import torch

from harness.checkpoints import write_checkpoint
from saltgate.engine import LLM, ModelError
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.formats.fp8 import Fp8Rows
from saltgate.engine.formats.int4 import Int4Groups
from saltgate.engine.formats.int8 import Int8Rows
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.loading import calibration
from saltgate.engine.weights import weights
from saltgate.engine.weights.store import WeightStore
from tests.support.engines import all_logits

FORMATS = ["int8", "fp8", "int4"]
MATRICES = 2 * 4 + 1


@pytest.fixture
def quantized(monkeypatch):
    """The matrices that have been quantized so far."""
    shapes = []

    def counted(quantize):
        return lambda matrix, *inputs: shapes.append(matrix.shape) or quantize(matrix, *inputs)

    for module, name in ((weights, "to_int8"), (weights, "to_fp8"), (calibration, "to_calibrated_int4")):
        monkeypatch.setattr(module, name, counted(getattr(module, name)))
    monkeypatch.setattr(calibration, "SAMPLE_LENGTH", 16)
    return shapes


def logits(model, quantization, folder):
    llm = LLM(model, quantization=quantization, weights_dir=str(folder), threads=1, kv_cache_tokens=64)
    return all_logits(llm, list(b"Salt is a mineral."))


@pytest.mark.parametrize("quantization", FORMATS)
def test_a_second_start_quantizes_only_what_was_damaged(tiny_model, tmp_path, quantized, quantization):
    first = logits(tiny_model, quantization, tmp_path)
    assert torch.equal(logits(tiny_model, quantization, tmp_path), first)
    assert len(quantized) == MATRICES

    flipped, cut, lost, *_ = sorted(tmp_path.glob(f"*/v1-{quantization}/model.layers.*"))
    flipped.write_bytes(flipped.read_bytes()[:-1] + bytes([flipped.read_bytes()[-1] ^ 1]))
    cut.write_bytes(cut.read_bytes()[:-1])
    lost.unlink()
    assert torch.equal(logits(tiny_model, quantization, tmp_path), first)
    assert len(quantized) == MATRICES + 3


def test_new_weights_in_the_same_folder_replace_the_kept_ones(tmp_path):
    model, store = write_checkpoint(tmp_path / "model"), tmp_path / "store"
    old = logits(model, "int8", store)
    write_checkpoint(model, initializer_range=0.1)
    assert torch.equal(new := logits(model, "int8", store), logits(model, "int8", tmp_path / "empty"))
    assert not torch.equal(new, old)
    assert len([path for path in store.rglob("*") if path.is_file()]) == MATRICES


def test_without_a_place_to_keep_them_only_int4_is_refused(tiny_model, tmp_path, quantized, caplog):
    (blocked := tmp_path / "file").touch()
    with pytest.raises(ModelError, match=f"cannot keep the int4 weights in {blocked}.*--weights-dir"):
        logits(tiny_model, "int4", blocked)
    assert not quantized
    assert torch.equal(logits(tiny_model, "int8", blocked), logits(tiny_model, "int8", tmp_path / "open"))
    assert caplog.text.count("The next start will quantize again") == 1


@pytest.mark.parametrize(
    ("kind", "form", "tolerance"),
    [("int8", Int8Rows, 0.02), ("fp8", Fp8Rows, 0.05), ("int4", Int4Groups, 0.12)],
)
def test_files_of_the_first_format_still_mean_the_same(
    tiny_model, tmp_path, monkeypatch, kind, form, tolerance
):
    monkeypatch.setattr(Checkpoint, "stamp", lambda _: "sample")
    store = WeightStore(tmp_path, Checkpoint(tiny_model))
    shutil.copytree(Path(__file__).with_name("samples"), store.folder)
    product = getattr(Kernels(), f"{kind}_product")(form(**store.get(kind, "layer")))
    original = torch.arange(2 * 128).view(2, 128).sin()
    assert (product(torch.eye(128)).T - original).norm() < tolerance * original.norm()
