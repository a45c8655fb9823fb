"""Where a marker falls, whatever the template does with the text."""

import pytest

from harness.checkpoints import SMOL_135M, write_tokenizer
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.text.chat import Chat
from saltgate.engine.text.positions import MessagePosition
from saltgate.engine.text.tokenizer import Tokenizer

CHAT = [
    {"role": "system", "content": " Rules <|end|> é🌊 \n"},
    {"role": "user", "content": "One\ntwo"},
    {"role": "assistant", "content": "<think>hm</think>Yes"},
    {"role": "user", "content": "Three"},
]
PLACES = [
    MessagePosition(0, len(CHAT[0]["content"])),
    MessagePosition(1, 3),
    MessagePosition(2, 9),
    MessagePosition(3, 5),
]


def prefixes(tokenizer, messages, places):
    ids, offsets, *_ = tokenizer.encode_chat_at(Chat(messages), places, 2048)
    assert list(ids) == tokenizer.encode_chat(messages, 2048)
    return [b"".join(map(tokenizer.token_bytes, ids[:offset])).decode() for offset in offsets]


def each(body, messages="messages"):
    return f"{{% for m in {messages} %}}{body}<|end|>{{% endfor %}}>"


@pytest.mark.parametrize(
    ("template", "endings"),
    [
        (each("{{ m.content }}"), ["é🌊 \n", "One", "<think>hm", "Three"]),
        (each("{{ m.content | trim }}"), ["é🌊", "One", "<think>hm", "Three"]),
        (each("{{ m.content | upper }}"), ["É🌊 \n", "ONE", "<THINK>HM", "THREE"]),
        (each("{{ m.content | tojson }}"), ["é🌊 \\n", '"One', "<think>hm", '"Three']),
        (
            each("{{ m.content }}={{ m.content }}"),
            ["é🌊 \n", "<|end|>One", "<|end|><think>hm", "<|end|>Three"],
        ),
        # What is dropped ends where the next text that counts begins.
        (each("{{ m.content.split('</think>')[-1] }}"), ["é🌊 \n", "One", "Yes<|end|>", "Three"]),
        ("[" + each("{{ m.content }}", "messages[1:]"), ["[", "One", "<think>hm", "Three"]),
        # A system prompt that comes last depends on all before it.
        ("[" + each("{{ m.content }}", "messages[1:] + messages[:1]"), ["[", "One", "<think>hm", "Three"]),
    ],
)
def test_a_place_is_found_through_any_template(tmp_path, template, endings):
    found = prefixes(Tokenizer(Checkpoint(write_tokenizer(tmp_path, template=template))), CHAT, PLACES)
    assert [prefix[-len(ending) :] for prefix, ending in zip(found, endings, strict=True)] == endings
    assert found == sorted(found, key=len)


@pytest.mark.real_model
def test_a_token_that_spans_the_place_is_left_out():
    tokenizer = Tokenizer(Checkpoint.locate(SMOL_135M, weights=False))
    chat = [{"role": "system", "content": "Be very helpful"}, {"role": "user", "content": "Hi"}]
    start = "<|im_start|>system\nBe very"
    assert prefixes(tokenizer, chat, [MessagePosition(0, 11), MessagePosition(0, 15)]) == [
        start,
        f"{start} helpful",
    ]
