from importlib.util import find_spec

import pytest

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.text.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def tokenizer(tiny_model):
    return Tokenizer(Checkpoint(tiny_model))


@pytest.fixture(autouse=True)
def _quick_triton_interpreter(monkeypatch):
    if find_spec("triton"):
        from tests.support.triton_interpreter import speed_up

        speed_up(monkeypatch)
