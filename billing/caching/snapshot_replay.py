"""What each TTL would have let prompts read on models that resume only from snapshots."""

from collections.abc import Sequence
from typing import Any

from billing.caching.classes import reusable_tokens
from billing.caching.schemas import CacheUse
from billing.caching.tree import Run, Step


class SnapshotReplay:
    def __init__(self) -> None:
        self._used_ms: dict[tuple[Run[Any], int], dict[int, int]] = {}  # by run and TTL, then by offset

    def read(self, use: CacheUse, path: Sequence[Step[Any]], ttl: int) -> int:
        """How far the prompt reads if all its breakpoints have this TTL. It then renews and writes."""
        offsets, reusable = use.snapshots or [], reusable_tokens(use.tokens.prompt, use.block_size)
        read = 0
        for run, stop in path:
            known = self._used_ms.get((run, ttl), {})
            live = self._used_ms[run, ttl] = {
                at: ms for at, ms in known.items() if use.at_ms - ms < ttl * 1000
            }
            read = max((at for at in live if at <= min(stop, reusable)), default=read)
        for run, stop in path:
            live = self._used_ms[run, ttl]
            for offset in (read, *offsets):
                if run.start < offset <= stop and (offset in live or offset > read):
                    live[offset] = use.at_ms
        return read
