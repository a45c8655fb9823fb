import mmap

import psutil
import pytest
import torch

from saltgate.engine import ModelError
from saltgate.engine.offloading import memory
from saltgate.engine.offloading.memory import MappedMemory, PinnedMemory

SIZE = 64 * mmap.PAGESIZE


def anonymous_bytes(folder):
    return sum(one.anonymous for one in psutil.Process().memory_maps() if one.path.startswith(str(folder)))


def test_only_resident_tensors_take_memory_of_the_process(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_REGION_BYTES", 2 * SIZE + mmap.PAGESIZE)
    mapped, values = MappedMemory(tmp_path), torch.randn(3, SIZE // 4)
    held = [mapped.hold(one, is_resident=not at) for at, one in enumerate(values)]
    places = [one.data_ptr() for one in held]
    for evicted, fetched in ((0, 2), (2, 1), (1, 0)):
        mapped.swap(held[evicted], held[fetched])
        assert torch.equal(torch.stack(held), values)
        assert anonymous_bytes(tmp_path) == SIZE
    assert [one.data_ptr() for one in held] == places
    assert not list(tmp_path.iterdir())


def test_pinned_tensors_trade_places_and_keep_their_values():
    pinned, values = PinnedMemory(2 * SIZE, torch.device("cpu")), torch.randn(2, 5, 3)
    one, other = (pinned.hold(part.clone(), is_resident=not at) for at, part in enumerate(values))
    places = one.data_ptr(), other.data_ptr()
    pinned.swap(one, other)
    assert (other.data_ptr(), one.data_ptr()) == places
    assert torch.equal(torch.stack([one, other]), values)


def test_a_folder_that_cannot_take_the_file_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ModelError, match=r"cannot keep the offloaded weights in .*--weights-dir"):
        MappedMemory(tmp_path / "file")
    mapped = MappedMemory(tmp_path)
    with open("/dev/full", "wb", buffering=0) as full:  # noqa: PTH123
        mapped.hold(torch.ones(1), is_resident=False)
        mapped._file = full
        with pytest.raises(ModelError, match="No space left"):
            mapped.hold(torch.ones(1), is_resident=False)
