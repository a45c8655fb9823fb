"""The room that retained pages take. The engine alone counts it, so no two gateways can sell it twice."""

from collections import Counter
from collections.abc import Collection, Container, Iterable

from saltgate.engine.cache.files import CachePartition
from saltgate.engine.cache.transfers import kind_of


class Room:
    """Counts each page once while it is `stored`, or is `wanted` by a request that will store or read it."""

    def __init__(self, stored: Container[bytes], page_bytes: list[int], block_bytes: int) -> None:
        self.wanted: Counter[bytes] = Counter()
        self._stored = stored
        self._page_bytes = page_bytes
        self._block_bytes = block_bytes
        self._bytes = 0
        self._bytes_by_partition: Counter[CachePartition] = Counter()

    def lacking(self, names: Iterable[bytes]) -> list[bytes]:
        """Those pages that take no room yet."""
        return [name for name in names if name not in self._stored and name not in self.wanted]

    def blocks_taken(self, added: Iterable[bytes] = (), partition: CachePartition | None = None) -> int:
        """What all pages take, or those of one `partition`, if the `added` ones are counted too."""
        taken = self._bytes_by_partition[partition] if partition else self._bytes
        return -(-(taken + self._bytes_of(added)) // self._block_bytes)

    def reserve(self, partition: CachePartition, names: Collection[bytes]) -> None:
        self.count(partition, names, 1)
        self.wanted.update(names)

    def release(self, partition: CachePartition, names: Collection[bytes]) -> None:
        for name in names:
            if others := self.wanted.pop(name) - 1:
                self.wanted[name] = others
        self.count(partition, names, -1)

    def count(self, partition: CachePartition, names: Iterable[bytes], sign: int) -> None:
        """Counts pages in just before they are stored or wanted, or out just after they have ceased to be."""
        change = sign * self._bytes_of(self.lacking(names))
        self._bytes += change
        if own := self._bytes_by_partition.pop(partition, 0) + change:
            self._bytes_by_partition[partition] = own

    def _bytes_of(self, names: Iterable[bytes]) -> int:
        return sum(self._page_bytes[kind_of(name)] for name in names)
