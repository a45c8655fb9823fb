import pytest
import torch

from harness.checkpoints import write_checkpoint, write_tokenizer
from saltgate.engine import LLM
from saltgate.engine.formats.gptq import to_calibrated_int4
from saltgate.engine.formats.int4 import to_int4
from saltgate.engine.loading import calibration
from saltgate.engine.weights.weights import Weights
from tests.support.engines import all_logits


def test_fitting_to_some_inputs_halves_the_error_on_others_like_them():
    torch.manual_seed(0)
    weight, mixing = torch.randn(70, 200), torch.randn(200, 200) * torch.logspace(0, -2, 200)[:, None]
    sample, unseen = torch.randn(2, 2000, 200) @ mixing
    fitted, rounded = (
        (unseen @ (matrix.dense(200) - weight).T).norm()
        for matrix in (to_calibrated_int4(weight, sample), to_int4(weight))
    )
    assert fitted < rounded * 0.6


@pytest.mark.parametrize("inputs", [torch.zeros(5, 64), torch.ones(1, 64)])
def test_inputs_that_say_little_and_flat_weights_do_no_harm(inputs):
    weight = torch.stack([torch.zeros(64), torch.full([64], -3.0), torch.linspace(-1, 2, 64)])
    assert (to_calibrated_int4(weight, inputs).dense(64) - weight).abs().max() < 0.25


@pytest.mark.parametrize("is_chat_model", [True, False])
def test_a_calibrated_model_is_closer_than_a_rounded_one(tmp_path, monkeypatch, is_chat_model):
    model = write_checkpoint(tmp_path, max_position_embeddings=100)
    if not is_chat_model:
        write_tokenizer(model, template=None)

    def logits(quantization):
        return all_logits(LLM(model, quantization=quantization, threads=1), list(range(32, 128)))

    exact, calibrated = logits("none"), logits("int4")
    monkeypatch.setattr(Weights, "_int4", calibration.RoundedWeights._int4)
    assert (calibrated - exact).norm() < (logits("int4") - exact).norm()
