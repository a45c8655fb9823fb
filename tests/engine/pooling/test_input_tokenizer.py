import random
import shutil

import pytest
from tokenizers import Tokenizer

from harness.checkpoints import edit_json
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.errors import ContextLengthError, InvalidRequestError
from saltgate.engine.pooling.tokenizer import InputTokenizer


@pytest.fixture(scope="module")
def ours(reranker):
    return InputTokenizer(Checkpoint(reranker))


@pytest.mark.parametrize("limit", [8, 9])
def test_pairs_are_cut_as_the_tokenizers_library_cuts_them(ours, reranker, limit):
    (theirs := Tokenizer.from_file(str(reranker / "tokenizer.json"))).enable_truncation(limit)
    documents = ["b " * count for count in range(limit)]
    for query in ("a " * count for count in range(limit)):
        expected = [theirs.encode(query, one) for one in documents]
        inputs, second_starts = ours.pairs(query, documents, limit, truncate=True)
        assert inputs == [one.ids for one in expected]
        assert second_starts == [one.type_ids.index(1) for one in expected]


def test_reading_only_the_start_of_a_text_gives_the_tokens_of_the_whole(ours, reranker):
    (theirs := Tokenizer.from_file(str(reranker / "tokenizer.json"))).enable_truncation(20)
    chance, words = random.Random(0), ["a", "tide", "x" * 99, "y" * 101, "z" * 400, " " * 200, "é"]
    texts = [" ".join(chance.choices(words, k=chance.randrange(60))) for _ in range(100)]
    assert ours.texts(texts, 20, truncate=True) == [one.ids for one in theirs.encode_batch(texts)]


def test_the_longest_text_passes_and_one_token_more_is_named(ours):
    assert len(ours.texts(["a" * 8], 10)[0]) == 10
    with pytest.raises(ContextLengthError, match=r"10 tokens, and input\[1\] is longer"):
        ours.texts(["a", "a" * 9], 10)
    with pytest.raises(ContextLengthError, match=r"the query with documents\[1\]"):
        ours.pairs("abc", ["a" * 4, "a" * 5], 10)
    with pytest.raises(ContextLengthError, match="and query is longer"):
        ours.pairs("a" * 8, [""], 10)


@pytest.mark.parametrize("text", ["a ", " ", "a"], ids=["words", "spaces", "one word"])
def test_little_of_a_huge_request_is_read_before_it_is_refused(ours, monkeypatch, text):
    read, tokenize = [], ours._ids
    monkeypatch.setattr(ours, "_ids", lambda texts: read.extend(texts) or tokenize(texts))
    with pytest.raises(InvalidRequestError):
        ours.texts([text * 1_000_000] * 2048, 128)
    assert sum(map(len, read)) < 200_000


def test_a_long_text_of_few_tokens_is_named_or_cut_like_any_other(ours):
    sparse = "ab" + " " * 20_000 + "c"
    with pytest.raises(ContextLengthError, match=r"13,056 characters of a text, and input\[1\] is longer"):
        ours.texts(["a", sparse], 10)
    assert ours.texts([sparse, "c"], 10, truncate=True) == ours.texts(["ab", "c"], 10)
    assert ours.pairs(sparse, [sparse], 10, truncate=True) == ours.pairs("ab", ["ab"], 10)


def test_a_callers_tokens_are_checked_and_keep_their_end(ours):
    assert ours.token_ids([[5], [0, 5, 6, 7, 2], [5, 6, 7, 8]], 3, truncate=True) == [
        [5],
        [0, 5, 2],
        [5, 6, 7],
    ]
    for ids, words in (([], "is empty"), ([256], "outside"), ([-1], "outside"), ([5] * 4, "is longer")):
        with pytest.raises(InvalidRequestError, match=rf"input\[1\].*{words}"):
            ours.token_ids([[5], ids], 3)


def test_a_bert_tokenizers_settings_outrank_its_file(reranker, tmp_path):
    folder = shutil.copytree(reranker, tmp_path / "copy")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer", do_lower_case=True)
    upper, lower = InputTokenizer(Checkpoint(folder)).texts(["É", "e"], 10)
    assert upper == lower
