import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from saltgate.engine.text.detokenizer import Detokenizer


def stream(pieces, stops):
    detokenizer, shown = Detokenizer(stops), []
    for piece in pieces:
        shown.append(detokenizer.push(piece))
        if detokenizer.stopped:
            return shown
    return [*shown, detokenizer.flush()]


@pytest.mark.parametrize(
    ("pieces", "stops", "shown"),
    [
        ([b"DEF", b"G", b"HI", b"J"], ["DEFGHIJ"], ["", "", "", ""]),
        ([b"DEF", b"G", b"x"], ["DEFGHIJ"], ["", "", "DEFGx", ""]),
        ([b"one, two. three"], [".", ","], ["one"]),
        ([b"aa", b"a", b"b"], ["aab"], ["", "a", ""]),
        ([b"a\xc3", b"\xa9b"], ["é"], ["a", ""]),
        ([b"a\xf0\x9f"], [], ["a", "\ufffd"]),
    ],
)
def test_what_is_shown_when(pieces, stops, shown):
    assert stream(pieces, stops) == shown


@settings(max_examples=300)
@given(st.text("abé🧂", max_size=20), st.text("abé🧂", min_size=1, max_size=3), st.integers(1, 5))
def test_the_text_is_the_same_however_its_bytes_are_cut(text, stop, size):
    data = text.encode()
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    assert "".join(stream(pieces, [stop])) == text.split(stop)[0]
