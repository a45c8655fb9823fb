import tokenizers

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.text.tokenizer import Tokenizer


def padding_tokenizer(folder, pieces):
    """It puts a space before each text, as SentencePiece does, and composes accents, as Qwen's does."""
    vocabulary = dict.fromkeys([*pieces, *"".join(pieces), *"▁\na"], -1)
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram(list(vocabulary.items())))
    inner.normalizer = tokenizers.normalizers.NFC()
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.decoder = tokenizers.decoders.Metaspace()
    inner.save(str(folder / "tokenizer.json"))
    return Tokenizer(Checkpoint(folder))
