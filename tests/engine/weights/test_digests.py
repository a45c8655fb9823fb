import hashlib
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from saltgate.engine import LLM
from saltgate.engine.config import TierConfig
from saltgate.engine.weights import digests
from saltgate.engine.weights.digests import FileDigests

SECOND_NS = 10**9


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that have been hashed, each long after it was written."""
    names, real = [], hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda file, kind: names.append(Path(file.name).name) or real(file, kind)
    )
    set_clock(monkeypatch, time.time_ns() + 3600 * SECOND_NS)
    return names


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"old")
    return path


def set_clock(monkeypatch, now_ns):
    monkeypatch.setattr(digests, "time", SimpleNamespace(time_ns=lambda: now_ns))


def sha256(data):
    return hashlib.sha256(data).digest()


def overwrite_keeping_size_and_mtime(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # within a tick of the kernel's clock
        path.write_bytes(b"new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_second_start_hashes_nothing_and_has_the_released_identity(tiny_model, tmp_path, hashed):
    def fingerprint():
        tiers = TierConfig(folder=str(tmp_path / "cache"), disk_tokens=64)
        llm = LLM(tiny_model, weights_dir=str(tmp_path), tiers=tiers, threads=1, kv_cache_tokens=64)
        return llm._core._opener._identity.split()[0].decode()

    names = ["config.json", "model.safetensors"]
    released = sha256(b"".join(sha256((tiny_model / name).read_bytes()) for name in names)).hex()
    assert [fingerprint(), fingerprint()] == [released, released]
    assert hashed == names


@pytest.mark.usefixtures("hashed")
def test_a_change_is_seen_though_size_and_mtime_stay(tmp_path, file):
    assert FileDigests(tmp_path).of(file) == sha256(b"old")
    overwrite_keeping_size_and_mtime(file)
    assert FileDigests(tmp_path).of(file) == sha256(b"new")


@pytest.mark.usefixtures("hashed")
def test_a_change_during_the_hashing_is_seen_the_next_time(tmp_path, file, monkeypatch):
    with monkeypatch.context() as patch:
        overtaken = lambda *_: overwrite_keeping_size_and_mtime(file) or hashlib.sha256(b"old")  # noqa: E731
        patch.setattr(hashlib, "file_digest", overtaken)
        FileDigests(tmp_path).of(file)
    assert FileDigests(tmp_path).of(file) == sha256(b"new")


@pytest.mark.parametrize(
    ("ctime_ns", "age_ns", "times"),
    [(1, 10**7, 2), (1, SECOND_NS, 1), (SECOND_NS, SECOND_NS, 2), (SECOND_NS, 3 * SECOND_NS, 1)],
)
def test_no_note_is_kept_while_a_write_could_get_the_same_ctime(
    tmp_path, file, hashed, monkeypatch, ctime_ns, age_ns, times
):
    monkeypatch.setattr(digests._Version, "of", lambda _: digests._Version(1, 3, ctime_ns, ctime_ns))
    set_clock(monkeypatch, ctime_ns + age_ns)
    assert [FileDigests(tmp_path).of(file) for _ in range(2)] == [sha256(b"old")] * 2
    assert len(hashed) == times


def test_a_note_that_was_cut_short_is_written_again(tmp_path, file, hashed):
    FileDigests(tmp_path).of(file)
    [note] = tmp_path.glob("*.json")
    note.write_bytes(note.read_bytes()[:-5])
    assert [FileDigests(tmp_path).of(file) for _ in range(2)] == [sha256(b"old")] * 2
    assert len(hashed) == 2


@pytest.mark.usefixtures("hashed")
def test_without_a_place_for_notes_it_only_warns(file, caplog):
    assert FileDigests(file / "digests").of(file) == sha256(b"old")
    assert f"The next start will hash {file} again" in caplog.text
