"""However a server cuts, labels and repeats its calls and usage, the reply and the counts are the same."""

import asyncio
import json
from itertools import pairwise, zip_longest
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from saltgate.engine.messages import Allowance
from saltgate.engine.sampling_params import SamplingParams
from saltgate.engine.text.parts import whole_blocks
from saltgate.gateway.backends.control import JobControl
from saltgate.gateway.backends.interface import Job, JobOutput, Rendered
from saltgate.gateway.backends.upstream.call import UpstreamCall
from saltgate.gateway.backends.upstream.tool_calls import CallAssembler
from saltgate.gateway.backends.upstream.wire import ChunkToolCall, UpstreamError

TOOLS = ("read", "read_file", "write")
SEEDED = settings(max_examples=300)

texts = st.text('ab {}[]:,"\\\né', max_size=6)
values = st.recursive(
    texts | st.integers(0, 9), lambda inner: st.dictionaries(st.sampled_from("xyz"), inner), max_leaves=4
)


def cut(draw, text):
    points = sorted(draw(st.sets(st.integers(1, len(text) - 1), max_size=5))) if len(text) > 1 else []
    return [text[start:stop] for start, stop in pairwise([0, *points, len(text)])]


@st.composite
def arguments_in_pieces(draw, style, arguments):
    text = json.dumps(arguments)
    pieces = cut(draw, text)
    if not arguments and draw(st.booleans()):
        return []
    return {
        "pieces": pieces,
        "object": [arguments],
        "encoded twice": cut(draw, json.dumps(text)),
        "cumulative": [
            "{",
            *("".join(pieces[: count + 1]) for count in range(pieces[0] == "{", len(pieces))),
        ],
        "then whole": [*pieces, text],
        "empty first": ["{}", *pieces],
    }[style]


@st.composite
def streams(draw):
    """Calls, and pieces in the style of one server."""
    style = draw(
        st.sampled_from(["pieces", "object", "encoded twice", "cumulative", "then whole", "empty first"])
    )
    indexes = draw(st.sampled_from(["right", "from 1", "all 0", "none", "arguments at 0"]))
    ids = draw(st.sampled_from(["first", "every piece", "none"]))
    names = draw(st.sampled_from(["first", "with the arguments", "every piece", "in pieces", "last"]))
    is_told_apart = indexes in ("right", "from 1") or ids == "every piece"
    # With no labels at all, a call that is named and sent twice is two.
    assume(
        style not in ("then whole", "empty first") or (indexes, ids, names) != ("none", "none", "every piece")
    )
    calls, groups = [], []
    for number in range(draw(st.integers(1, 3))):
        name, arguments = draw(st.sampled_from(TOOLS)), draw(st.dictionaries(st.sampled_from("abc"), values))
        if (
            indexes == "all 0" or not is_told_apart
        ):  # only the arguments show where such a call ends, and that it is no repeat
            arguments = {"number": number} | arguments
        functions = [{"arguments": one} for one in draw(arguments_in_pieces(style, arguments))]
        if names == "in pieces":
            functions = [{"name": name[:2]}, {"name": name[2:]}, *functions]
        elif names == "last" and ids == "every piece" and style != "encoded twice":
            functions.append({"name": name})
        elif names == "every piece" and functions:
            functions = [one | {"name": name} for one in functions]
        elif names == "with the arguments" and functions:
            functions[0] |= {"name": name}
        else:
            functions.insert(0, {"name": name})
        groups.append([])
        for place, function in enumerate(functions):
            at_name = number + 1 if "name" in function else 0
            index = {
                "right": number,
                "from 1": number + 1,
                "all 0": 0,
                "none": None,
                "arguments at 0": at_name,
            }
            has_id = ids == "every piece" or (ids == "first" and not place)
            groups[-1].append(
                {"index": index[indexes], "id": f"c{number}" if has_id else "", "function": function}
            )
        calls.append((name, arguments))
    may_interleave = is_told_apart and style not in ("then whole", "empty first") and names != "last"
    if may_interleave and draw(st.booleans()):
        groups = zip_longest(*groups)  # interleaved
    if style == "encoded twice" and not is_told_apart:  # whose end no bracket shows
        return calls[:1], groups[0]
    return calls, [piece for group in groups for piece in group if piece]


def assembled(pieces):
    assembler, parts = CallAssembler(TOOLS), []
    for piece in pieces:
        assembler.add(msgspec.convert(piece, ChunkToolCall))
        parts += assembler.take(is_last=False)
    early = len(parts)
    parts += assembler.take(is_last=True)
    return [(one.name, one.text) for one in whole_blocks(parts)], assembler.is_cut, early


@SEEDED
@given(streams())
def test_calls_come_out_whole_and_in_order(stream):
    calls, pieces = stream
    found, is_cut, _ = assembled(pieces)
    assert ([(name, json.loads(text)) for name, text in found], is_cut) == (calls, False)


def test_arguments_are_passed_on_as_they_come():
    pieces = [
        {"function": {"name": "read"}},
        *({"function": {"arguments": one}} for one in ('{"a', '":', "1")),
    ]
    assert assembled(pieces) == ([("read", '{"a":1')], True, 4)


def test_equal_calls_that_their_labels_tell_apart_are_two():
    function = {"name": "read", "arguments": '{"a":1}'}
    for labels in (
        [{"index": 0}, {"index": 1}],
        [{"index": 0, "id": "a"}, {"index": 0, "id": "b"}],
        [{}, {}],
    ):
        assert len(assembled([one | {"function": function} for one in labels])[0]) == 2


@pytest.mark.parametrize(
    "functions",
    [[{"arguments": '{"a":1}'}], [{"name": "read", "arguments": '{"a":1}'}, {"arguments": '{"a":2}'}]],
)
def test_what_no_call_can_be_made_of_is_a_failure(functions):
    with pytest.raises(UpstreamError):
        assembled([{"function": one} for one in functions])


@st.composite
def usage_streams(draw):
    """Each choice's tokens, and the bytes of a stream that reports them as one server does."""
    counts = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    style = draw(
        st.sampled_from(
            [
                "last",
                "all at the end",
                "all together",
                "total with each end",
                "with the last end",
                "running",
                "for each choice",
                "with each end",
                "timings",
                "zeros",
            ]
        )
    )
    order = draw(st.permutations([index for index, count in enumerate(counts) for _ in range(count + 1)]))

    def usage(output, **more):
        return {"usage": {"prompt_tokens": 50, "completion_tokens": output, **more}}

    events, seen = [], [0] * len(counts)
    for place, index in enumerate(order):
        seen[index] += 1
        is_end = seen[index] > counts[index]
        choice = {"finish_reason": "length"} if is_end else {"delta": {"content": "word"}}
        events.append(event := {"choices": [{"index": index, **choice}]})
        own = min(seen[index], counts[index])
        if style == "running":
            event |= usage(own)
        elif style == "all together":
            event |= usage(sum(map(min, seen, counts)), cached_tokens=32)
        elif style == "total with each end" and is_end:
            event |= usage(sum(counts), cached_tokens=32)
        elif style == "zeros":
            event["usage"] = {"prompt_tokens": 0, "completion_tokens": 0}
        elif style == "timings" and not is_end:
            event["timings"] = {"cache_n": 32, "prompt_n": 18, "predicted_n": own}
        elif is_end and style in ("for each choice", "timings"):
            events.append({"choices": [], **usage(own, cached_tokens=32)})
        elif is_end and (
            style == "with each end" or (style == "with the last end" and place == len(order) - 1)
        ):
            event |= usage(own if style == "with each end" else sum(counts), cached_tokens=32)
    if style == "all at the end":
        events += [{"choices": [], **usage(count, cached_tokens=32)} for count in counts]
    if style in ("last", "running", "zeros"):
        events.append({"choices": [], **usage(sum(counts), cached_tokens=32)})
    ending = draw(st.sampled_from(["\n\n", "\r\n\r\n", "\n\n: ping\n\n"]))
    return counts, cut(draw, "".join(f"data: {one}{ending}" for one in [*map(json.dumps, events), "[DONE]"]))


async def events_for(choices, pieces):
    content = SimpleNamespace(_read_nowait=lambda _: pieces.pop(0).encode(), at_eof=lambda: not pieces)

    async def send():
        return SimpleNamespace(status=200, headers={}, content=content, connection=None)

    control, sampling = JobControl(Allowance(9, final=True)), SamplingParams(n=choices)
    job = Job(request_id="r", rendered=Rendered("x", 1), sampling=sampling, salt=b"", control=control)
    return [
        one
        async for one in UpstreamCall(
            job, SimpleNamespace(max_tokens=9, context=None, chat=None, own_stops=[])
        ).events(send)
    ]


@SEEDED
@given(usage_streams())
def test_usage_comes_out_the_same(stream):
    counts, pieces = stream
    *events, usage = asyncio.run(events_for(len(counts), pieces))
    assert (usage.computed_tokens, usage.reused_tokens, usage.output_tokens) == (18, 32, sum(counts))
    assert not usage.estimated
    outputs = [one.output for one in events if isinstance(one, JobOutput)]
    texts = ["".join(one.text for one in outputs if one.choice == index) for index in range(len(counts))]
    assert texts == ["word" * count for count in counts]
