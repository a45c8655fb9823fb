"""Real tokenizers against `tokenizers` itself."""

import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.core.choice import ChoiceWriter
from saltgate.engine.errors import ContextLengthError
from saltgate.engine.grammar.matcher import GrammarCompiler
from saltgate.engine.grammar.notation import literal
from saltgate.engine.messages import Delta
from saltgate.engine.sampling_params import SamplingParams
from saltgate.engine.scheduler.sampling_plan import Distribution, GenerationDefaults
from saltgate.engine.scheduler.sequence import Sample
from saltgate.engine.text import windows
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.prompt_memory import PromptMemory
from tests.support import published_tokenizers
from tests.support.engines import sequence_of
from tests.support.prompts import check_a_growing_chat

pytestmark = pytest.mark.real_model

NO_LIMIT = 10**6
CODE = "def f(x):\n    if x:\n\t\treturn '<b>é</b>'  # two\n\n\n" + " " * 31 + "pass\r\n"
TEXTS = [CODE, " One space", "  Two spaces ", "\nNaïve 🧂 海水 \u00a0\u00ad 12345 <table><td>1</td></table>"]

_random = random.Random(0)
_LENGTH = 2 * windows.WINDOW + 999
LONG_TEXTS = {
    "code": (Path(__file__).read_text() * 9)[:_LENGTH],
    "digits": "".join(_random.choices("0123456789", k=_LENGTH)),
    "one word": "".join(_random.choices("abcdefgh海é🧂", k=_LENGTH)),
    "blank": "".join(_random.choices(" \n\t", [20, 1, 1], k=_LENGTH)),
    "spaces": "a\n" + " " * _LENGTH + "\nb",
    "a rule": "x" + "=" * _LENGTH,
    "markers": "<s>[INST]<|im_start|><bos> a" * 600,
}


@pytest.fixture(scope="module", params=published_tokenizers.NAMES)
def both(request, missing):
    if request.param in published_tokenizers.ON_NPM and not shutil.which("npm"):
        missing("npm", "apt-get install npm, or brew install node")
    folder = published_tokenizers.folder_of(request.param, request.config.cache.mkdir("tokenizers"))
    return Tokenizer(Checkpoint(folder)), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def reply(tokenizer, token_ids, *, begins_text):
    """As it is streamed, and joined."""
    plan = GenerationDefaults(Distribution(), frozenset()).plan(SamplingParams(logprobs=1))
    sequence = sequence_of([0], 1, plan, 1 + len(token_ids))
    choice = ChoiceWriter(sequence, tokenizer, begins_text=begins_text)
    return Delta.joined([choice.append(Sample(one, -1.0, ((one, -1.0),))) for one in token_ids])


@pytest.mark.parametrize("in_windows", [False, True])
def test_prompts_are_what_tokenizers_encodes(both, monkeypatch, in_windows):
    if in_windows:
        monkeypatch.setattr(windows, "_MOST_TOKENS_AT_ONCE", 0)
    ours, theirs = both
    for text in (*TEXTS, *LONG_TEXTS.values()):
        assert ours.encode(f".{text}", NO_LIMIT) == theirs.encode(f".{text}").ids, text[:40]


def test_a_growing_chat_has_the_tokens_of_a_fresh_one(both):
    ours, theirs = both
    chance, memory, text = random.Random(0), PromptMemory().under("tenant", 0, b"salt"), "."
    for _ in range(30):
        text += chance.choice([*TEXTS, " ", "\n"]) + chance.choice(
            ["</s>", "<|im_end|>", "<|eot_id|>", "<eos>"]
        )
        assert ours.begin(text, NO_LIMIT, memory).finish() == theirs.encode(text).ids
    if ours.has_chat_template:
        assert sum(check_a_growing_chat(ours, chance, 6) for _ in range(6)) >= 18


def test_every_added_token_is_what_tokenizers_decodes(both):
    ours, theirs = both
    letter = theirs.token_to_id("a")
    for token_id in theirs.get_added_tokens_decoder():
        expected = theirs.decode([letter, token_id], skip_special_tokens=False)
        assert "a" + ours.token_bytes(token_id).decode() == expected


@pytest.mark.parametrize("text", TEXTS)
def test_replies_and_their_logprobs_are_what_tokenizers_decodes(both, text):
    ours, theirs = both
    token_ids = theirs.encode(text, add_special_tokens=False).ids
    continued = theirs.decode([theirs.token_to_id("a"), *token_ids]).removeprefix("a")
    for begins_text, expected in ((True, theirs.decode(token_ids)), (False, continued)):
        whole = reply(ours, token_ids, begins_text=begins_text)
        assert whole.text == expected
        assert b"".join(one.chosen.raw for one in whole.logprobs).decode() == expected
        assert all(one.top == [one.chosen] for one in whole.logprobs)


def test_a_reply_under_a_grammar_decodes_to_what_the_grammar_asks_for(both):
    ours, theirs = both
    end, token_ids = max(ours.silent_token_ids), []
    matcher = GrammarCompiler(ours, ours.vocab_size, [end]).for_grammar(f"start: {literal(CODE)}")()
    while (token_id := int(matcher.banned.argmin())) != end:
        token_ids.append(token_id)
        matcher.advance(token_id)
    assert theirs.decode(token_ids) == reply(ours, token_ids, begins_text=True).text == CODE


@pytest.mark.parametrize(
    "text", ["7" * 1_900_000, "🧂" * 500_000, "<" * 1_900_000], ids=lambda one: ascii(one[0])
)
@pytest.mark.parametrize("limit", [8192, 40_000])
def test_a_huge_prompt_is_refused_after_about_one_context_and_a_window_at_a_time(
    both, monkeypatch, text, limit
):
    ours, _ = both
    inner, read = ours._inner, []

    def counting(encode):
        def counted(texts, **options):
            [encoding] = encodings = encode(texts, **options)
            read.append((len(texts[0]), len(encoding)))
            return encodings

        return counted

    methods = {name: counting(getattr(inner, name)) for name in ("encode_batch", "encode_batch_fast")}
    monkeypatch.setattr(ours, "_inner", SimpleNamespace(**methods))
    with pytest.raises(ContextLengthError):
        ours.encode(text, limit)
    characters, tokens = zip((0, 0), *read, strict=True)
    assert max(characters) <= windows.WINDOW
    assert sum(tokens) <= 1.5 * limit + 2 * max(tokens)
