import pytest

from engine.checkpoint import Checkpoint
from engine.text.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def tokenizer(tiny_model):
    return Tokenizer(Checkpoint(tiny_model))
