"""Prompts that are tokenized with a memory of earlier ones, and the same done afresh and in one piece."""

from bisect import bisect_right
from datetime import UTC, datetime, timedelta
from itertools import accumulate, takewhile
from operator import eq
from unittest import mock

from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.text.chat import Chat, Tool
from saltgate.engine.text.positions import MessagePosition, ToolPosition, perturbed_after
from saltgate.engine.text.segments import NO_MEMORY
from saltgate.gateway.backends.prompt_memory import PromptMemory
from saltgate.gateway.backends.tokenizing import begin_rendering

_LIMIT = 10**6
_PIECES = [
    *(
        "salt",
        " sea",
        "ax",
        "x",
        "1234",
        "56",
        "é",
        "e\u0301",
        "\u0301",
        "海水",
        "🧂",
        "'s",
        ".",
        "=" * 9,
        "▁",
    ),
    *(" ", "  ", "\n", "\n\n", "\t", "\r\n", "\u00a0", "<", "|>", "<think>", "</think>", "/no_think"),
    *("<|end|>", "<|turn|>", "<s>", "</s>", "<|im_end|>", "[INST]", "<|eot_id|>", "<end_of_turn>"),
]
_TOOLS = [Tool(name, "Tells", {"type": "object", "properties": {}}, False, "") for name in ("tide", "wind")]


def tokenize(prompt, tokenizer, limit, constraint=None):
    return begin_rendering(prompt, tokenizer, limit, NO_MEMORY, constraint).finish()


def check_a_growing_chat(tokenizer, chance, turns, *, forgets=False):
    """Returns how many of its turns the template took. Between them, anything about the chat may change."""
    memory = PromptMemory(12_000 if forgets else 2**20).under("tenant", 0, b"salt")
    messages = [{"role": "system", "content": _text(chance)}] * chance.randrange(2)
    tools, now, taken = _TOOLS[: chance.randrange(3)], datetime(2027, 1, 1, tzinfo=UTC), 0
    for turn in range(turns):
        messages.append({"role": "user", "content": _text(chance)})
        answer = _answer(chance, turn)
        continues = chance.random() < 0.2
        shown = [*messages, {"role": "assistant", "content": _text(chance)}] if continues else list(messages)
        chat = Chat(shown, tools=tools, continues=continues, thinking=chance.choice([None, True, False]))
        with mock.patch("saltgate.engine.text.tokenizer.local_time", return_value=now):
            taken += _check(tokenizer, chat, _points(chance, chat), now, memory)
        messages += answer
        match chance.randrange(8):
            case 0:
                messages = messages[-len(answer) - 1 :]
            case 1:
                at = chance.randrange(len(messages))
                messages[at] = messages[at] | {"content": messages[at]["content"] + chance.choice(_PIECES)}
            case 2:
                tools, now = _TOOLS[: chance.randrange(3)], now + timedelta(days=1)
    return taken


def _check(tokenizer, chat, points, now, memory):
    def text_of(one):
        return tokenizer._render(one, [], now)[0].text

    try:
        text, *others = map(text_of, [chat, *(perturbed_after(chat, point) for point in points)])
    except InvalidRequestError:
        return False
    whole = tokenizer._inner.encode(text, add_special_tokens=False)
    ids, ends = [tokenizer._marker_ids.get(one, one) for one in whole.ids], [end for _, end in whole.offsets]
    cuts = accumulate((sum(takewhile(bool, map(eq, text, other))) for other in others), max)
    offsets = [bisect_right(ends, cut) if cut else 0 for cut in cuts]
    for _ in range(2):
        encoded = tokenizer.begin_chat(chat, points, _LIMIT, memory).finish()
        assert (list(encoded.token_ids), encoded.offsets) == (ids, offsets), (text, points)
    return True


def _text(chance):
    return "".join(chance.choices(_PIECES, k=chance.choice([0, 1, 1, 2, 5, 12])))


def _answer(chance, turn):
    said = {"role": "assistant", "content": _text(chance)}
    if chance.random() < 0.4:
        said["reasoning_content"] = _text(chance)
    if chance.random() < 0.7:
        return [said]
    function = {"name": "tide", "arguments": {"port": _text(chance)}}
    calling = said | {"tool_calls": [{"id": f"call_{turn}", "type": "function", "function": function}]}
    return [calling, {"role": "tool", "tool_call_id": f"call_{turn}", "content": _text(chance)}, said]


def _points(chance, chat):
    points = [ToolPosition(1)] if chat.tools and chance.random() < 0.3 else []
    for at in sorted(chance.choices(range(len(chat.messages)), k=chance.randrange(3))):
        length = len(chat.messages[at]["content"])
        points.append(MessagePosition(at, chance.choice([length, chance.randint(0, length)])))
    return points
