from saltgate.engine.pooling.tokenizer import InputTokenizer
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.encoder import EncoderBackend
from saltgate.gateway.backends.engine import EngineBackend
from saltgate.gateway.backends.engine_base import EngineClient
from saltgate.gateway.backends.interface import Backend


def backend_over(engine: EngineClient, tokenizer: Tokenizer | InputTokenizer) -> Backend:
    """The backend for the kind of model that the engine has loaded, and whose `tokenizer` this is."""
    if isinstance(tokenizer, Tokenizer):
        return EngineBackend(engine, tokenizer)
    return EncoderBackend(engine, tokenizer)
