"""The threads that move blocks between the device, RAM, disk and other engines."""

import threading
import time
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, takewhile
from queue import SimpleQueue
from typing import NamedTuple, Protocol

import structlog

from engine.cache.files import BlockFiles, Shelf

_BATCH_BYTES = 8 << 20  # so that a step which must wait for a copy waits a few milliseconds
_READERS = 4
_LOANS_AT_ONCE = 4  # each way
_HASH_BYTES = 32

_log = structlog.get_logger()


class Pages(Protocol):
    """The device's pages of one kind as bytes, for any thread."""

    @property
    def block_bytes(self) -> int: ...
    def read(self, blocks: Sequence[int]) -> list[bytes]: ...
    def write(self, blocks: Sequence[int], contents: Sequence[bytes]) -> None: ...


@dataclass(eq=False, slots=True)
class Kept:
    """A block that is kept. `data` is set while it is in RAM, and `filed_until_ms` while it is on disk."""

    block_hash: bytes
    shelf: Shelf
    until_ms: int
    filed_until_ms: int = 0
    data: bytes | None = None
    copying: Future[None] | None = None
    is_dropped: bool = False

    @property
    def kind(self) -> int:
        return kind_of(self.block_hash)


class Borrowed(NamedTuple):
    """A page that another engine has."""

    block_hash: bytes

    @property
    def kind(self) -> int:
        return kind_of(self.block_hash)


class OnDevice(NamedTuple):
    kind: int
    page: int


Borrow = Callable[[list[bytes]], Generator[bytes]]
"""The pages of those names, in order, for as long as they can be had."""


class Offer(NamedTuple):
    """Another engine's pages. To one sequence, they are one more tier."""

    names: Container[bytes]
    borrow: Borrow


def kind_of(name: bytes) -> int:
    return int.from_bytes(name[_HASH_BYTES:])


@dataclass(eq=False)
class Load:
    """Pages on their way to the device. The first `restored` have arrived. `loan` has the borrowed ones."""

    blocks: list[Kept | Borrowed]
    targets: list[int]
    loan: Generator[bytes] | None = None
    restored: int = 0
    is_over: bool = False
    progressed_at: float = field(default_factory=time.monotonic)
    writing: threading.Lock = field(default_factory=threading.Lock)

    def end(self) -> None:
        """Nothing is written to `targets` after this."""
        with self.writing:
            self.is_over = True


class Listener(Protocol):
    def copied(self, batch: list[Kept], sources: list[int]) -> None: ...
    def filed(self, block: Kept, until_ms: int | None) -> None: ...
    def fetched(self, block: Kept, data: bytes | None) -> None: ...
    def went_missing(self, block: Kept) -> None: ...
    def measured(self, spare_bytes: int) -> None: ...


class Transfers:
    """Copying has a thread of its own, so that the device never waits for the disk.

    The listener hears of results only in `deliver`, and so on the engine's thread.
    """

    def __init__(self, pages: Sequence[Pages], files: BlockFiles | None, listener: Listener) -> None:
        self._pages = pages
        self._files = files
        self._listener = listener
        self._copier, self._writer = ThreadPoolExecutor(1, "copier"), ThreadPoolExecutor(1, "writer")
        self._loader, self._readers = ThreadPoolExecutor(2, "loader"), ThreadPoolExecutor(_READERS, "reader")
        # Apart, so that a slow network holds up no disk, and two engines cannot wait for each other.
        self._borrowers = ThreadPoolExecutor(_LOANS_AT_ONCE, "borrower")
        self._lenders = ThreadPoolExecutor(_LOANS_AT_ONCE, "lender")
        self._results: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._write_error = ""

    def deliver(self) -> None:
        while not self._results.empty():
            self._results.get()()

    def save(self, blocks: list[Kept], sources: list[int]) -> None:
        """From the device to RAM, and on to disk."""
        for batch in self._batches(blocks):
            copying = self._start(self._copier, partial(self._copy, blocks[batch], sources[batch]))
            for block in blocks[batch]:
                block.copying = copying

    def file(self, blocks: list[Kept]) -> None:
        if self._files and blocks:
            self._start(self._writer, partial(self._file, self._files, blocks))

    def renew(self, blocks: list[Kept]) -> None:
        if self._files and blocks:
            self._start(self._writer, partial(self._renew, self._files, blocks))

    def delete(self, shelf: Shelf, block_hashes: list[bytes]) -> None:
        if self._files:
            self._start(self._writer, partial(self._files.delete, shelf, block_hashes))

    def measure(self) -> None:
        if self._files:
            self._start(self._writer, partial(self._measure, self._files))

    def load(self, load: Load) -> None:
        self._start(self._borrowers if load.loan else self._loader, partial(self._load, load))

    def lend(
        self, pages: list[Kept | OnDevice], send: Callable[[Iterator[bytes]], None], then: Callable[[], None]
    ) -> None:
        """`then` is called on the engine's thread, once the device's pages are no longer needed."""
        sending = self._start(self._lenders, lambda: send(self._contents(pages)))
        sending.add_done_callback(lambda _: self._results.put(then))

    def flush(self) -> None:
        """Wait until all that was saved is on disk. For any thread."""
        for thread in (self._copier, self._writer):
            thread.submit(int).result()

    def _start(self, threads: ThreadPoolExecutor, job: Callable[[], None]) -> Future[None]:
        future = threads.submit(job)
        future.add_done_callback(self._pass_on_fault)
        return future

    def _pass_on_fault(self, done: Future[None]) -> None:
        if done.exception():
            self._results.put(done.result)  # which raises it on the engine's thread

    def _batches(self, blocks: Sequence[Kept | Borrowed | OnDevice]) -> Iterator[slice]:
        """Each is of one kind."""
        stop = 0
        for kind, run in groupby(block.kind for block in blocks):
            start, stop = stop, stop + len(list(run))
            size = max(1, _BATCH_BYTES // self._pages[kind].block_bytes)
            yield from (slice(at, min(at + size, stop)) for at in range(start, stop, size))

    def _copy(self, batch: list[Kept], sources: list[int]) -> None:
        for block, data in zip(batch, self._pages[batch[0].kind].read(sources), strict=True):
            block.data = data
        self._results.put(partial(self._listener.copied, batch, sources))
        self.file(batch)

    def _file(self, files: BlockFiles, blocks: list[Kept]) -> None:
        for block in blocks:
            until_ms: int | None = block.until_ms
            try:
                if (data := block.data) and not block.is_dropped:
                    files.write(block.shelf, block.block_hash, data, block.until_ms)
                    self._write_error = ""
            except OSError as error:
                until_ms = None
                if not self._write_error:
                    _log.error("the cache cannot be written to disk", cause=str(error))
                self._write_error = str(error)
            self._results.put(partial(self._listener.filed, block, until_ms))

    def _renew(self, files: BlockFiles, blocks: list[Kept]) -> None:
        for block in blocks:
            until_ms = max(block.filed_until_ms, block.until_ms)
            if not files.renew(block.shelf, block.block_hash, until_ms):
                self._results.put(partial(self._listener.went_missing, block))

    def _measure(self, files: BlockFiles) -> None:
        try:
            spare_bytes = files.spare_bytes()
        except OSError:
            spare_bytes = 0
        self._results.put(partial(self._listener.measured, spare_bytes))

    def _contents(self, pages: list[Kept | OnDevice]) -> Iterator[bytes]:
        for batch in (pages[one] for one in self._batches(pages)):
            sources = [one.page for one in batch if isinstance(one, OnDevice)]
            copies = iter(self._pages[batch[0].kind].read(sources) if sources else ())
            for data in self._gather(batch, copies):
                if data is None:
                    return
                yield data

    def _gather(
        self, batch: Sequence[Kept | Borrowed | OnDevice], others: Iterator[bytes]
    ) -> list[bytes | None]:
        """`others` are the contents of those that are not kept here."""
        kept = self._readers.map(self._fetch, [one for one in batch if isinstance(one, Kept)])
        return [next(kept if isinstance(one, Kept) else others, None) for one in batch]

    def _load(self, load: Load) -> None:
        with ExitStack() as stack:
            self._restore(load, stack.enter_context(closing(load.loan)) if load.loan else iter(()))

    def _restore(self, load: Load, borrowed: Iterator[bytes]) -> None:
        """It reads on past a damaged block, so that all damage is found, and mended, by one request."""
        is_whole = True
        for batch in (load.blocks[one] for one in self._batches(load.blocks)):
            if load.is_over:
                return
            contents = self._gather(batch, borrowed)
            good = list(filter(None, takewhile(bool, contents))) if is_whole else []
            is_whole = len(good) == len(batch)
            with load.writing:
                if good and not load.is_over:
                    targets = load.targets[load.restored : load.restored + len(good)]
                    self._pages[batch[0].kind].write(targets, good)
                    load.restored += len(good)
                load.progressed_at = time.monotonic()
        load.end()

    def _fetch(self, block: Kept) -> bytes | None:
        if copying := block.copying:
            copying.result()
        if (data := block.data) is None and self._files:
            data = self._files.read(block.shelf, block.block_hash)
        self._results.put(partial(self._listener.fetched, block, data))
        return data
