"""The threads that move blocks between the device, RAM, disk and other engines."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, takewhile
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from saltgate.engine.cache.files import BlockFiles, CachePartition

_BATCH_BYTES = 8 << 20  # so that a step which must wait for a copy waits a few milliseconds
_READERS = 4
_PEER_TRANSFERS_AT_ONCE = 4  # each way
_HASH_BYTES = 32

_log = logging.getLogger(__name__)


class Pages(Protocol):
    """The device's pages of one kind as bytes, for any thread."""

    @property
    def block_bytes(self) -> int: ...
    def read(self, blocks: Sequence[int]) -> list[bytes]: ...
    def write(self, blocks: Sequence[int], contents: Sequence[bytes]) -> None: ...
    def converted(self, page: bytes) -> bytes | None: ...


@dataclass(eq=False, slots=True)
class StoredPage:
    """A page in the tiers. `data` is set while it is in RAM, and `disk_until_ms` while it is on disk."""

    block_hash: bytes
    partition: CachePartition
    until_ms: int
    disk_until_ms: int = 0
    data: bytes | None = None
    copying: Future[None] | None = None
    is_dropped: bool = False

    @property
    def kind(self) -> int:
        return kind_of(self.block_hash)


class RemotePage(NamedTuple):
    """A page that another engine has."""

    block_hash: bytes

    @property
    def kind(self) -> int:
        return kind_of(self.block_hash)


class OnDevice(NamedTuple):
    kind: int
    page: int


FetchRemote = Callable[[list[bytes]], Generator[bytes]]
"""Yields a peer's pages of the given names, in order, until one cannot be had."""


class PeerPages(NamedTuple):
    """The pages that another engine has. To one sequence, they are one more tier."""

    names: Container[bytes]
    fetch_remote: FetchRemote


def kind_of(name: bytes) -> int:
    return int.from_bytes(name[_HASH_BYTES:])


@dataclass(eq=False)
class PageLoad:
    """Pages on their way to the device, of which the first `restored` have arrived."""

    blocks: list[StoredPage | RemotePage]
    targets: list[int]
    remote_pages: Generator[bytes] | None = None
    restored: int = 0
    is_over: bool = False
    progressed_at: float = field(default_factory=time.monotonic)
    writing: threading.Lock = field(default_factory=threading.Lock)

    def end(self) -> None:
        """Ends the load. Nothing is written to `targets` after this."""
        with self.writing:
            self.is_over = True


class TransferListener(Protocol):
    def copied(self, batch: list[StoredPage], sources: list[int]) -> None: ...
    def written(self, block: StoredPage, until_ms: int | None) -> None: ...
    def fetched(self, block: StoredPage, data: bytes | None) -> None: ...
    def went_missing(self, block: StoredPage) -> None: ...
    def measured(self, spare_bytes: int) -> None: ...


class Transfers:
    """Moves pages on background threads. Copying has its own, so the device never waits for the disk.

    The listener gets results only in `deliver`, and so on the engine's thread.
    """

    def __init__(self, pages: Sequence[Pages], files: BlockFiles | None, listener: TransferListener) -> None:
        self._pages = pages
        self._files = files
        self._listener = listener
        self._copier, self._writer = ThreadPoolExecutor(1, "copier"), ThreadPoolExecutor(1, "writer")
        self._loader, self._readers = ThreadPoolExecutor(2, "loader"), ThreadPoolExecutor(_READERS, "reader")
        # Apart, so that a slow network holds up no disk, and two engines cannot wait for each other.
        self._receivers = ThreadPoolExecutor(_PEER_TRANSFERS_AT_ONCE, "peer-receiver")
        self._senders = ThreadPoolExecutor(_PEER_TRANSFERS_AT_ONCE, "peer-sender")
        self._results: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._write_error = ""
        self._held_loads: deque[list[PageLoad]] = deque()  # behind each micro-batch in flight

    def deliver(self) -> None:
        while not self._results.empty():
            self._results.get()()

    def save(self, blocks: list[StoredPage], sources: list[int]) -> None:
        """Starts to copy pages from the device to RAM, and on to disk."""
        for batch in self._batches(blocks):
            copying = self._start(self._copier, partial(self._copy, blocks[batch], sources[batch]))
            for block in blocks[batch]:
                block.copying = copying

    def write_files(self, blocks: list[StoredPage]) -> None:
        if self._files and blocks:
            self._start(self._writer, partial(self._write_files, self._files, blocks))

    def renew(self, blocks: list[StoredPage]) -> None:
        if self._files and blocks:
            self._start(self._writer, partial(self._renew, self._files, blocks))

    def delete(self, partition: CachePartition, block_hashes: list[bytes]) -> None:
        if self._files:
            self._start(self._writer, partial(self._files.delete, partition, block_hashes))

    def measure(self) -> None:
        if self._files:
            self._start(self._writer, partial(self._measure, self._files))

    def load(self, load: PageLoad) -> None:
        if self._held_loads:
            load.progressed_at = math.inf  # it is not stuck, however long the micro-batches take
            self._held_loads[-1].append(load)
        else:
            self._start_load(load)

    def hold_loads(self) -> None:
        """Notes a micro-batch, which later loads wait for. It may yet write pages that were freed since."""
        self._held_loads.append([])

    def release_loads(self) -> None:
        """Notes that the oldest micro-batch has been through every stage."""
        for load in self._held_loads.popleft():
            load.progressed_at = time.monotonic()
            self._start_load(load)

    def send_to_peer(
        self,
        pages: list[StoredPage | OnDevice],
        send: Callable[[Iterator[bytes]], None],
        then: Callable[[], None],
    ) -> None:
        """Runs `send` on a thread. Once that is done, `then` is called on the engine's thread."""
        sending = self._start(self._senders, lambda: send(self._contents(pages)))
        sending.add_done_callback(lambda _: self._results.put(then))

    def flush(self) -> None:
        """Wait until all that was saved is on disk. For any thread."""
        for thread in (self._copier, self._writer):
            thread.submit(int).result()

    def _start_load(self, load: PageLoad) -> None:
        self._start(self._receivers if load.remote_pages else self._loader, partial(self._load, load))

    def _start(self, threads: ThreadPoolExecutor, job: Callable[[], None]) -> Future[None]:
        future = threads.submit(job)
        future.add_done_callback(self._pass_on_fault)
        return future

    def _pass_on_fault(self, done: Future[None]) -> None:
        if done.exception():
            self._results.put(done.result)  # which raises it on the engine's thread

    def _batches(self, blocks: Sequence[StoredPage | RemotePage | OnDevice]) -> Iterator[slice]:
        """Splits pages into batches of one kind and of bounded size."""
        stop = 0
        for kind, run in groupby(block.kind for block in blocks):
            start, stop = stop, stop + len(list(run))
            size = max(1, _BATCH_BYTES // self._pages[kind].block_bytes)
            yield from (slice(at, min(at + size, stop)) for at in range(start, stop, size))

    def _copy(self, batch: list[StoredPage], sources: list[int]) -> None:
        for block, data in zip(batch, self._pages[batch[0].kind].read(sources), strict=True):
            block.data = data
        self._results.put(partial(self._listener.copied, batch, sources))
        self.write_files(batch)

    def _write_files(self, files: BlockFiles, blocks: list[StoredPage]) -> None:
        for block in blocks:
            until_ms: int | None = block.until_ms
            try:
                if (data := block.data) and not block.is_dropped:
                    files.write(block.partition, block.block_hash, data, block.until_ms)
                    self._write_error = ""
            except OSError as error:
                until_ms = None
                if not self._write_error:
                    _log.error("the cache cannot be written to disk: %s", error)
                self._write_error = str(error)
            self._results.put(partial(self._listener.written, block, until_ms))

    def _renew(self, files: BlockFiles, blocks: list[StoredPage]) -> None:
        for block in blocks:
            until_ms = max(block.disk_until_ms, block.until_ms)
            if not files.renew(block.partition, block.block_hash, until_ms):
                self._results.put(partial(self._listener.went_missing, block))

    def _measure(self, files: BlockFiles) -> None:
        try:
            spare_bytes = files.spare_bytes()
        except OSError:
            spare_bytes = 0
        self._results.put(partial(self._listener.measured, spare_bytes))

    def _contents(self, pages: list[StoredPage | OnDevice]) -> Iterator[bytes]:
        for batch in (pages[one] for one in self._batches(pages)):
            sources = [one.page for one in batch if isinstance(one, OnDevice)]
            copies = iter(self._pages[batch[0].kind].read(sources) if sources else ())
            for data in self._gather(batch, copies):
                if data is None:
                    return
                yield data

    def _gather(
        self, batch: Sequence[StoredPage | RemotePage | OnDevice], others: Iterator[bytes | None]
    ) -> list[bytes | None]:
        """The contents of a batch. Pages that are not stored here take theirs from `others`."""
        stored = self._readers.map(self._fetch, [one for one in batch if isinstance(one, StoredPage)])
        return [next(stored if isinstance(one, StoredPage) else others, None) for one in batch]

    def _load(self, load: PageLoad) -> None:
        with closing(load.remote_pages) if load.remote_pages else nullcontext():
            self._restore(load, load.remote_pages or iter(()))

    def _restore(self, load: PageLoad, remote: Iterator[bytes]) -> None:
        """Writes a load's pages to the device. It reads on past damage, so that one request finds it all."""
        is_whole = True
        for batch in (load.blocks[one] for one in self._batches(load.blocks)):
            if load.is_over:
                return
            pages = self._pages[batch[0].kind]
            contents = self._gather(batch, map(pages.converted, remote))
            good = list(filter(None, takewhile(bool, contents))) if is_whole else []
            is_whole = len(good) == len(batch)
            with load.writing:
                if good and not load.is_over:
                    targets = load.targets[load.restored : load.restored + len(good)]
                    pages.write(targets, good)
                    load.restored += len(good)
                load.progressed_at = time.monotonic()
        load.end()

    def _fetch(self, block: StoredPage) -> bytes | None:
        if copying := block.copying:
            copying.result()
        if (data := block.data) is None and self._files:
            data = self._files.read(block.partition, block.block_hash)
            data = data and self._pages[block.kind].converted(data)
        self._results.put(partial(self._listener.fetched, block, data))
        return data
