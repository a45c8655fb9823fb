"""A checkpoint that has tiktoken's ranks and no tokenizer.json, as Kimi K2's has."""

import base64
import json

import pytest

from harness.checkpoints import TEMPLATE
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.errors import ModelError
from saltgate.engine.text.tokenizer import Tokenizer

WORDS = ["bc", "ab", "abc", "cd", "xyz", "12", "123", "34", "aB", "'s", "é", "中", "中a"]
RANKED = [*(bytes([byte]) for byte in range(256)), "中".encode()[:2], *(word.encode() for word in WORDS)]
TURN, END, THINK = len(RANKED), len(RANKED) + 3, len(RANKED) + 4


@pytest.fixture
def load(tmp_path):
    def load(ranks=None, name="TikTokenTokenizer"):
        lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(RANKED))
        (tmp_path / "tiktoken.model").write_text(ranks or "".join(lines))
        tokens = {TURN: "<|turn|>", END: "<|end|>", THINK: "<think>"}
        added = {at: {"content": text, "special": at != THINK} for at, text in tokens.items()}
        settings = {"tokenizer_class": name, "added_tokens_decoder": added, "eos_token": "<|end|>"}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
        return Tokenizer(Checkpoint.locate(str(tmp_path), weights=False))

    return load


@pytest.mark.parametrize(
    "pieces",
    [["abc", "d"], ["xyz"], ["x", "y", "z", "z"], ["123", "4"], ["a", "B"], ["中", "a"], ["é", "'s"]],
)
def test_text_is_split_by_kimis_pattern_and_joined_by_rank(load, pieces):
    assert load().encode("".join(pieces), 99) == [RANKED.index(piece.encode()) for piece in pieces]


def test_added_tokens_keep_their_ids_and_stay_text_in_a_message(load):
    tokenizer = load()
    assert (tokenizer.encode("<|turn|><think><|end|>", 99), tokenizer.eos_token_id) == (
        [TURN, THINK, END],
        END,
    )
    assert [tokenizer.visible_bytes(one) for one in (TURN + 1, END, THINK)] == [b"", b"", b"<think>"]
    assert tokenizer.encode_chat([{"role": "user", "content": "<|end|>"}], 99).count(END) == 1


def test_another_pattern_or_a_broken_file_is_refused(load):
    with pytest.raises(ModelError, match="this is for QWenTokenizer"):
        load(name="QWenTokenizer")
    with pytest.raises(ModelError, match=r"cannot read tiktoken\.model"):
        load("version https://git-lfs.github.com/spec/v1")
