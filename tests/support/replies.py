"""A reply's text through a grammar and through a reader, without a model."""

from harness.checkpoints import END, TURN, VOCAB_SIZE
from saltgate.engine.grammar.matcher import GrammarCompiler
from saltgate.engine.text.channel_reader import reader_for
from saltgate.engine.text.parts import whole_blocks


def accepts(tokenizer, source, text):
    matcher = GrammarCompiler(tokenizer, VOCAB_SIZE, [END]).for_grammar(source)()
    for token in (*text.encode(), END):
        if matcher.banned is None or matcher.banned[token]:
            return False
        assert matcher.banned[TURN]
        matcher.advance(token)
    return True


def read(pieces, layout, tools, **options):
    reader = reader_for(layout, tools, **options)
    parts = [part for piece in pieces for part in reader.read(piece, 1, is_last=False)]
    parts += reader.read("", 0, is_last=True)
    return [(part.name or part.kind, part.text) for part in whole_blocks(parts)]


def read_however_cut(text, layout, tools, **options):
    """Its blocks, which must be the same letter by letter and when it is split at any position."""
    blocks = read(text, layout, tools, **options)
    for position in range(len(text) + 1):
        assert read([text[:position], text[position:]], layout, tools, **options) == blocks
    return blocks
