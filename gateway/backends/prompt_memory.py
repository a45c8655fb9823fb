"""What a worker remembers of recent prompts, so that a conversation's next turn costs only what is new."""

import asyncio
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec import Struct

MOST_BYTES = 128 * 2**20
KEPT_SECONDS = 600  # from the last use

_SWEEP_SECONDS = 1
_ENTRY_BYTES = 400  # besides its source and its result: the key, the salt, and the entry's place in the order
_SPARE_PART = 64  # of the whole is freed at once, since making room looks at every tenant

_Owner = tuple[str, int]  # a tenant's id, and its cache's epoch
_Key = tuple[bytes, str, str | bytes]  # a salt, a kind and a source


class _Entry(Struct, gc=False):
    result: bytes
    size: int
    used_at: float


class _Share:
    """One tenant's entries, from the least recently used."""

    def __init__(self) -> None:
        self.entries: OrderedDict[_Key, _Entry] = OrderedDict()
        self.size = 0

    def shrink_to(self, size: int) -> None:
        while self.size > size:
            self.size -= self.entries.popitem(last=False)[1].size

    def drop_unused_since(self, moment: float) -> None:
        while self.entries and next(iter(self.entries.values())).used_at <= moment:
            self.size -= self.entries.popitem(last=False)[1].size


class PromptMemory:
    """All tenants' entries, in `most_bytes`. Safe to share among threads.

    Room is made at the cost of those who have most, so no tenant loses an entry to one that has more.
    """

    def __init__(self, most_bytes: int = MOST_BYTES, clock: Callable[[], float] = time.monotonic) -> None:
        self.size = 0
        self._most_bytes = most_bytes
        self._clock = clock
        self._shares: dict[_Owner, _Share] = {}
        self._lock = threading.Lock()

    def under(self, tenant_id: str, epoch: int, salt: bytes) -> "SaltedMemory":
        return SaltedMemory(self, (tenant_id, epoch), salt)

    def get(self, owner: _Owner, key: _Key) -> bytes | None:
        with self._lock:
            if not ((share := self._shares.get(owner)) and (entry := share.entries.get(key))):
                return None
            share.entries.move_to_end(key)
            entry.used_at = self._clock()
            return entry.result

    def put(self, owner: _Owner, key: _Key, result: bytes) -> None:
        size = _ENTRY_BYTES + sys.getsizeof(key[2]) + len(result)
        with self._lock:
            share = self._shares.get(owner) or self._shares.setdefault(owner, _Share())
            if key not in share.entries:
                share.entries[key] = _Entry(result, size, self._clock())
                share.size += size
                self.size += size
            if self.size > self._most_bytes:
                self._make_room()

    def sweep(self, epochs: Mapping[str, int]) -> None:
        """Forgets what has expired, and what is from before the `epochs` of tenants that were purged."""
        with self._lock:
            expired_at = self._clock() - KEPT_SECONDS
            for (tenant_id, epoch), share in list(self._shares.items()):
                share.drop_unused_since(expired_at)
                if not share.entries or epoch < epochs.get(tenant_id, 0):
                    del self._shares[tenant_id, epoch]
            self.size = sum(share.size for share in self._shares.values())

    async def keep_sweeping(self, epochs: Mapping[str, int]) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self.sweep(epochs)

    def _make_room(self) -> None:
        """From the smallest share up, each may keep an equal part of the room that is left."""
        room = kept = self._most_bytes - self._most_bytes // _SPARE_PART
        shares = sorted(self._shares.values(), key=lambda share: share.size)
        for index, share in enumerate(shares):
            share.shrink_to(room // (len(shares) - index))
            room -= share.size
        self.size = kept - room


class SaltedMemory(NamedTuple):
    """The part of a worker's memory that requests with one salt can read and add to."""

    whole: PromptMemory
    owner: _Owner
    salt: bytes

    def get(self, kind: str, source: str | bytes) -> bytes | None:
        return self.whole.get(self.owner, (self.salt, kind, source))

    def put(self, kind: str, source: str | bytes, result: bytes) -> None:
        self.whole.put(self.owner, (self.salt, kind, source), result)
