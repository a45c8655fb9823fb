import pytest

from saltgate.engine.distributed.framing import FrameReader, frame_bytes

PAYLOADS = [b"first", b"", bytes(70_000), b"\n"]
STREAM = b"".join(map(frame_bytes, PAYLOADS))


def pieces(stream, size):
    return (stream[at : at + size] for at in range(0, len(stream), size))


@pytest.mark.parametrize("size", [1, 3, 4096, len(STREAM)])
def test_payloads_do_not_depend_on_how_the_stream_is_split(size):
    reader = FrameReader()
    assert [payload for piece in pieces(STREAM, size) for payload in reader.feed(piece)] == PAYLOADS
    assert not reader.is_mid_frame


@pytest.mark.parametrize("size", [3, len(STREAM)])
def test_a_stream_that_ends_within_a_frame_gives_only_the_whole_ones(size):
    reader, stream = FrameReader(), pieces(STREAM[:-1], size)
    assert [reader.read(lambda: next(stream)) for _ in range(3)] == PAYLOADS[:3]
    with pytest.raises(EOFError):
        reader.read(lambda: next(stream, b""))
    assert reader.is_mid_frame
