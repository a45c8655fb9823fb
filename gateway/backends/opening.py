from pathlib import Path

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.pooling.tokenizer import InputTokenizer
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.encoder import EncoderBackend
from saltgate.gateway.backends.engine import EngineBackend
from saltgate.gateway.backends.engine_base import EngineClient
from saltgate.gateway.backends.interface import Backend


def backend_over(engine: EngineClient, folder: Path) -> Backend:
    """The backend for the kind of model that the engine has loaded from `folder`. It reads the tokenizer."""
    checkpoint = Checkpoint(folder)
    if engine.info.kind == "generation":
        return EngineBackend(engine, Tokenizer(checkpoint))
    return EncoderBackend(engine, InputTokenizer(checkpoint))
