"""Whole pages, of which each stage holds its own layers' bytes."""

from collections.abc import Sequence

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.distributed.pipeline.messages import PageFormat
from saltgate.engine.distributed.pipeline.stages import Stages
from saltgate.engine.distributed.ranks import ReadPages, WritePages
from saltgate.engine.runtime.pages import PageBytes


class EarlierPages:
    """One earlier stage's part of the pages of a kind."""

    def __init__(self, stages: Stages, stage: int, kind: CacheKind, form: PageFormat) -> None:
        self.layout, self.block_bytes, self.ranks = form.layout, form.block_bytes, form.ranks
        self._stages, self._stage, self._kind = stages, stage, kind

    def read(self, blocks: Sequence[int]) -> list[bytes]:
        return self._stages.ask(self._stage, ReadPages(self._kind, list(blocks))).contents

    def write(self, blocks: Sequence[int], contents: Sequence[bytes]) -> None:
        self._stages.ask(self._stage, WritePages(self._kind, list(blocks), list(contents)))


class JoinedPages:
    """Pages from the `parts` of all stages. They are laid out as without stages: by rank, then by layer."""

    def __init__(self, parts: Sequence[PageBytes]) -> None:
        self.layout = " ".join(one.layout for one in parts)
        self.block_bytes = sum(one.block_bytes for one in parts)
        self.ranks = parts[0].ranks
        self._parts = parts
        self._widths = [one.block_bytes // self.ranks for one in parts]

    def read(self, blocks: Sequence[int]) -> list[bytes]:
        return [self._joined(own) for own in zip(*(one.read(blocks) for one in self._parts), strict=True)]

    def write(self, blocks: Sequence[int], contents: Sequence[bytes]) -> None:
        if any(len(page) != self.block_bytes for page in contents):  # or it would be another stage that fails
            raise ValueError(f"a page has {self.block_bytes} bytes")
        first = 0
        for part, width in zip(self._parts, self._widths, strict=True):
            starts = range(first, self.block_bytes, sum(self._widths))
            part.write(blocks, [b"".join(page[at : at + width] for at in starts) for page in contents])
            first += width

    def _joined(self, by_stage: Sequence[bytes]) -> bytes:
        return b"".join(
            own[rank * width : (rank + 1) * width]
            for rank in range(self.ranks)
            for own, width in zip(by_stage, self._widths, strict=True)
        )
