import pytest

from saltgate.gateway import sse

STREAM = ': ping\r\n\r\nevent: a\ndata: {"text": "a\u2028ä"}\r\n\r\ndata:[DONE] '.encode()


@pytest.mark.parametrize("size", [1, 7, len(STREAM)])
def test_the_events_are_the_same_however_the_stream_is_cut(size):
    reader = sse.EventReader()
    events = [one for at in range(0, len(STREAM), size) for one in reader.feed(STREAM[at : at + size])]
    assert (events, reader.feed(b"", is_last=True)) == (['{"text": "a\u2028ä"}'.encode()], [sse.DONE])


def test_an_event_without_an_end_is_refused():
    with pytest.raises(sse.EventTooLongError):
        sse.EventReader().feed(b"data: " + b"a" * sse.MAX_EVENT_BYTES)
