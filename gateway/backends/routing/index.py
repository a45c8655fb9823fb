from collections.abc import Iterable, Sequence

from saltgate.engine.cache.tiers import wall_clock_ms
from saltgate.engine.messages import RetainedRange
from saltgate.engine.vision.tiles import PromptTile
from saltgate.gateway.backends.routing.directory import Directory
from saltgate.gateway.backends.routing.prefix_keys import SOUGHT, STORED, offsets_before, prefix_keys
from saltgate.gateway.backends.routing.router import CachedPrefix

_BEST_EFFORT_MS = 15 * 60_000


class PrefixIndex:
    """Remembers which servers were sent which prompts, as a few keys each in a directory."""

    def __init__(self, directory: Directory, block_size: int) -> None:
        self._directory = directory
        self._block_size = block_size

    async def look_up(
        self,
        numbers: Iterable[int],
        prompt: Sequence[int],
        salt: bytes,
        keeps: Iterable[RetainedRange] = (),
        tiles: Iterable[PromptTile] = (),
    ) -> dict[int, CachedPrefix]:
        """The longest prefix of `prompt` that each of those servers is known to have, by its number."""
        ends = {len(prompt) - 1, *(min(keep.stop, len(prompt)) for keep in keeps)}
        offsets = {offset for end in ends for offset in offsets_before(end, self._block_size, SOUGHT)}
        if not (keys := prefix_keys(prompt, salt, offsets, tiles)):
            return {}
        found = zip(keys.items(), await self._directory.holders(salt, list(keys.values())), strict=True)
        cached, unseen = {}, sum({1 << number for number in numbers})
        for (offset, key), holders in reversed(list(found)):
            while new := holders & unseen:
                cached[number := new.bit_length() - 1] = CachedPrefix(offset, key)
                unseen ^= 1 << number
        return cached

    def note(
        self,
        number: int,
        tokens: Sequence[int],
        salt: bytes,
        keeps: Iterable[RetainedRange] = (),
        tiles: Iterable[PromptTile] = (),
    ) -> None:
        """Records that a server has these tokens, for a while or until their leases end."""
        ends = [(len(tokens) - 1, wall_clock_ms() + _BEST_EFFORT_MS)]
        ends += [(min(keep.stop, len(tokens)), keep.until_ms) for keep in keeps]
        deadlines = {
            offset: until_ms
            for end, until_ms in sorted(ends, key=lambda pair: pair[1])
            for offset in offsets_before(end, self._block_size, STORED)
        }
        by_offset = prefix_keys(tokens, salt, deadlines, tiles)
        self._directory.note(salt, number, {key: deadlines[offset] for offset, key in by_offset.items()})

    def flush(self, salt: bytes) -> None:
        """Call it before a reply ends, since the next turn may come to another worker at once."""
        self._directory.flush(salt)
