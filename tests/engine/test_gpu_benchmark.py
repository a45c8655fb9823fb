"""`benchmarks.gpu` needs a GPU to measure, but its engines can be tried on any machine."""

import pytest

from benchmarks.gpu import models
from saltgate.engine import SamplingParams
from saltgate.engine.messages import Finished, Generate

SHAPE = models.Shape(128, 256, 2, 4, 2, 512)


@pytest.mark.parametrize("quantization", ["none", "int8", "fp8", "int4"])
def test_an_engine_with_random_weights_generates(tmp_path, quantization):
    core = models.random_engine(SHAPE, tmp_path, quantization=quantization, device="cpu", kv_cache_tokens=256)
    core.add(Generate("r", [1, 2, 3], SamplingParams(max_tokens=1), b""))
    end = core.step()[-1]
    assert isinstance(end, Finished)
    assert end.output_tokens == 1
