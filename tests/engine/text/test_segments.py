"""What is remembered of earlier prompts never changes a token."""

import json
import random

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from harness.checkpoints import TEMPLATE, write_tokenizer
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.errors import ContextLengthError
from saltgate.engine.text.chat import Chat
from saltgate.engine.text.positions import MessagePosition
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.prompt_memory import PromptMemory
from tests.support.families import FAMILIES
from tests.support.prompts import check_a_growing_chat

LIMIT = 10**5
BARE = (
    "{% for m in messages %}{{ m.content }}<|end|>{{ ' ' if m.role == 'user' else '<|turn|>' }}{% endfor %}"
)
TEMPLATES = {one.template: name for name, one in FAMILIES.items()} | {
    BARE: "bare",
    "{{ strftime_now('%d %b') }}" + TEMPLATE: "dated",
    "{% for m in messages | reverse %}{{ loop.index }}{{ m.content | trim }}<|end|>{% endfor %}": "reversed",
    (
        "{% for m in messages %}<|turn|>{{ tools | tojson if loop.last }}"
        "{{ m.reasoning_content if loop.revindex < 3 }}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    ): "rewriting",
}
NEIGHBOURLY = {
    "a space before the first piece": {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first")},
    "a space before each piece": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
    "a normalizer that prepends": {"normalizer": normalizers.Prepend("_")},
    "a normalizer that strips": {
        "normalizer": normalizers.Sequence([normalizers.NFC(), normalizers.Strip()])
    },
}


def load(folder, template=TEMPLATE):
    return Tokenizer(Checkpoint(write_tokenizer(folder, template=template)))


def turns(*texts):
    return Chat([{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)])


@pytest.fixture
def memory():
    return PromptMemory().under("tenant", 0, b"salt")


@pytest.mark.parametrize("template", TEMPLATES, ids=TEMPLATES.values())
def test_a_growing_chat_has_the_tokens_of_a_fresh_one_under_any_template(tmp_path, template):
    tokenizer, chance = load(tmp_path, template), random.Random(template)
    assert sum(check_a_growing_chat(tokenizer, chance, 5, forgets=one) for one in (False, True)) >= 5


@pytest.mark.parametrize("kind", NEIGHBOURLY)
def test_and_under_a_tokenizer_whose_pieces_depend_on_their_neighbours(tmp_path, kind):
    for seed in range(10):
        chance = random.Random(f"{kind} {seed}")
        file = write_tokenizer(tmp_path, template=chance.choice([BARE, TEMPLATE])) / "tokenizer.json"
        inner = tokenizers.Tokenizer.from_file(str(file))
        for part, value in NEIGHBOURLY[kind].items():
            setattr(inner, part, value)
        inner.add_tokens(
            [
                "▁",
                tokenizers.AddedToken("  ", normalized=False),
                tokenizers.AddedToken("salt", single_word=True, rstrip=True),
            ]
        )
        settings = json.loads(inner.to_str())
        for marker in settings["added_tokens"][:4]:
            marker |= {
                flag: chance.random() < 0.3 for flag in ("lstrip", "rstrip", "single_word", "normalized")
            }
        file.write_text(json.dumps(settings))
        assert check_a_growing_chat(Tokenizer(Checkpoint(tmp_path)), chance, 6) == 6


def test_a_token_that_could_run_into_a_marker_keeps_a_prompt_in_one_piece(tmp_path):
    file = write_tokenizer(tmp_path, template=BARE) / "tokenizer.json"
    inner = tokenizers.Tokenizer.from_file(str(file))
    inner.add_tokens([tokenizers.AddedToken("tx", normalized=False)])
    inner.save(str(file))
    assert check_a_growing_chat(Tokenizer(Checkpoint(tmp_path)), random.Random(0), 30) == 30


def test_only_new_turns_are_tokenized(tmp_path, memory):
    tokenizer, texts = load(tmp_path), [letter * 5000 for letter in "abcde"]
    points = [MessagePosition(0, 2500), MessagePosition(2, 5000)]

    def new_texts(chat, points=()):
        pending = tokenizer.begin_chat(chat, points, LIMIT, memory)
        assert pending.finish() == tokenizer.encode_chat_at(chat, points, LIMIT)
        return pending.new_bytes // 5000

    assert new_texts(turns(*texts[:3]), points) == 3
    assert new_texts(turns(*texts), points) == 2
    assert new_texts(turns(*texts[2:])) == 0  # as when it is truncated
    assert new_texts(turns("changed", *texts[1:])) == 0


def test_a_raw_prompt_is_remembered_between_its_markers(tmp_path, memory):
    tokenizer, start = load(tmp_path), "a" * 5000 + "<|end|>"
    tokenizer.begin(start + "b", LIMIT, memory).finish()
    pending = tokenizer.begin(start + "c", LIMIT, memory)
    assert pending.new_bytes < 100
    assert pending.finish() == tokenizer.encode(start + "c", LIMIT)


def test_another_tokenizer_is_served_nothing(tmp_path, memory):
    for _ in range(2):
        pending = load(tmp_path).begin("no markers", LIMIT, memory)
        assert pending.new_bytes == len("no markers")
        pending.finish()


def test_remembered_turns_count_towards_the_limit(tmp_path, memory):
    tokenizer, chat = load(tmp_path), turns(*(letter * 8000 for letter in "abc"))
    tokenizer.begin_chat(chat, [], LIMIT, memory).finish()
    with pytest.raises(ContextLengthError):
        tokenizer.begin_chat(chat, [], 20_000, memory).finish()
