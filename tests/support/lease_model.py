"""The rules of the cache, a block at a time and as plainly as can be. It shares no code with the product."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

BLOCK = 4
UNSETTLED = 8


@dataclass
class Ask:
    """`markers` are offsets with TTLs in seconds. `space` stands for all that goes into the salt."""

    tenant: str
    model: str
    space: object
    tokens: bytes
    markers: list
    implicit: bool
    at_ms: int
    on_sale: list
    implicit_ttl: int | None
    least: int
    breakpoints: list = field(default_factory=list)
    found: dict = field(default_factory=dict)
    snapshots: dict = field(default_factory=dict)
    declined: bool = False
    booked_ms: int = 0

    def blocks(self):
        """Each by its end, and named by everything up to there."""
        ends = range(BLOCK, len(self.tokens) + 1, BLOCK)
        return {end: (self.tenant, self.model, self.space, self.tokens[:end]) for end in ends}

    def owner(self, position):
        return next((ttl for offset, ttl, _ in self.breakpoints if offset > position), None)

    def is_read(self, end):
        return any(ttl >= (self.owner(end - 1) or 0) for ttl in self.found.get(end, ()))

    def writes(self):
        return {
            end: block
            for end, block in self.blocks().items()
            if self.owner(end - 1) and not self.is_read(end)
        }


class Model:
    def __init__(self, pool, share):
        self.pool, self.share = pool, share
        self.quotas = {}
        self.leases = defaultdict(dict)  # by block, then by TTL: when it expires
        self.pending = {}

    def is_valid(self, ask):
        ttls = [ttl for _, ttl in ask.markers]
        return len(ttls) <= 4 and ttls == sorted(ttls, reverse=True) and set(ttls) <= set(ask.on_sale)

    def look_up(self, ask, now_ms):
        """Whether it may go on, and need not wait for a writer."""
        ask.breakpoints = [one for one in self._placed(ask) if one[0] >= max(ask.least, 1)]
        ask.found, ask.booked_ms = self._found(ask), now_ms
        if self._must_wait(ask):
            return False
        for index, (offset, _, implicit) in enumerate(ask.breakpoints):
            if not self._fits(ask, index and ask.breakpoints[index - 1][0], offset, implicit, now_ms):
                ask.breakpoints, ask.declined = ask.breakpoints[:index], True
                break
        self._reserve(ask)
        return True

    def start(self, ask):
        for end, block in ask.blocks().items():
            if ask.is_read(end) and (longest := max(ask.found[end])) in ask.on_sale:
                self._lease(block, longest, ask.at_ms)

    def end_prefill(self, ask, now_ms):
        for end, block in ask.writes().items():
            self._lease(block, ask.owner(end - 1), now_ms)
        self.leave(ask)

    def leave(self, ask):
        self.pending = {block: writer for block, writer in self.pending.items() if writer != id(ask)}

    def classes(self, ask, reused, done=None):
        """For each token: "uncached", "read", or the TTL that it is written at."""
        if done is not None:
            ask.breakpoints = []
        result = []
        for position in range(len(ask.tokens) if done is None else done):
            if ask.is_read(position // BLOCK * BLOCK + BLOCK):
                result.append("read")
            else:
                result.append(ask.owner(position) or ("read" if position < reused else "uncached"))
        return result

    def purge(self, tenant):
        self.leases = defaultdict(
            dict, {block: own for block, own in self.leases.items() if block[0] != tenant}
        )

    def leased(self, now_ms):
        """Tokens by tenant and model."""
        live = {block for block in self.leases if self._live(block, now_ms)} | self.pending.keys()
        return Counter(block[:2] for block in live for _ in range(BLOCK))

    def _placed(self, ask):
        wanted = [(offset, ttl, False) for offset, ttl in ask.markers]
        if ask.implicit and ask.implicit_ttl and len(wanted) < 4:
            wanted.append((len(ask.tokens), min(ask.implicit_ttl, wanted[-1][1] if wanted else 10**9), True))
        return [(offset // BLOCK * BLOCK, ttl, implicit) for offset, ttl, implicit in wanted]

    def _found(self, ask):
        return {end: self._live(block, ask.at_ms) for end, block in ask.blocks().items()}

    def _must_wait(self, ask):
        return any(block in self.pending and not ask.is_read(end) for end, block in ask.blocks().items())

    def _reserve(self, ask):
        self.pending |= dict.fromkeys(ask.writes().values(), id(ask))

    def _room_taken(self, ask, offset):
        return sum(BLOCK for end in ask.writes() if end <= offset and not ask.found[end])

    def _fits(self, ask, earlier, offset, implicit, now_ms):
        if (added := self._room_taken(ask, offset)) == self._room_taken(ask, earlier):
            return True
        leased, quota = self.leased(now_ms), self.quotas[ask.tenant]
        if quota is None:
            own, quota = leased[ask.tenant, ask.model], self.pool * self.share
        else:
            own = sum(tokens for (tenant, _), tokens in leased.items() if tenant == ask.tenant)
        pooled = sum(tokens for (_, model), tokens in leased.items() if model == ask.model)
        return own + added <= (quota / 2 if implicit else quota) and pooled + added <= self.pool

    def _live(self, block, at_ms):
        return [ttl for ttl, expires_ms in self.leases[block].items() if at_ms < expires_ms]

    def _lease(self, block, ttl, at_ms):
        self.leases[block][ttl] = max(self.leases[block].get(ttl, 0), at_ms + ttl * 1000)


class SnapshotModel(Model):
    """Of models that resume only from snapshots. `leases` and `pending` are by the block before each one."""

    def __init__(self, pool, share, snapshot_tokens):
        super().__init__(pool, share)
        self.snapshot_tokens = snapshot_tokens

    def renewals(self, ask):
        """The snapshot that each read block is best served by, and those at breakpoints."""
        usable, used = self._usable(ask), {offset for offset, _, _ in ask.breakpoints}
        for end in filter(ask.is_read, ask.blocks()):
            used.add(max((ttl, at) for at, ttl in usable.items() if at >= end)[1])
        return {end: ttl for end, ttl in ask.snapshots.items() if end in used}

    def purchases(self, ask):
        return {offset: ask.owner(offset - 1) for offset, _, _ in ask.breakpoints if not ask.is_read(offset)}

    def start(self, ask):
        for end, ttl in self.renewals(ask).items():
            if ttl in ask.on_sale:
                self._lease(ask.blocks()[end], ttl, ask.at_ms)

    def end_prefill(self, ask, now_ms):
        for end, ttl in self.purchases(ask).items():
            self._lease(ask.blocks()[end], ttl, now_ms)
        self.leave(ask)

    def leased(self, now_ms):
        tokens = Counter()
        for snapshot in self._held(now_ms):
            tokens[snapshot[:2]] += self.snapshot_tokens
        return tokens + Counter(block[:2] for block in self._held_blocks(now_ms) for _ in range(BLOCK))

    def _held(self, at_ms):
        return {block for block in self.leases if self._live(block, at_ms)} | self.pending.keys()

    def _held_blocks(self, at_ms):
        return self._blocks_before(self._held(at_ms))

    def _blocks_before(self, held):
        return {(*space, text[:end]) for *space, text in held for end in range(BLOCK, len(text) + 1, BLOCK)}

    def _placed(self, ask):
        placed = []
        for offset, ttl, implicit in super()._placed(ask):
            while offset > len(ask.tokens) - (UNSETTLED if implicit else 1):
                offset -= BLOCK
            if all(offset >= earlier for earlier, _, _ in placed):
                placed.append((offset, ttl, implicit))
        return self._with_branch(ask, [one for one in placed if one[0] >= max(ask.least, 1)])

    def _with_branch(self, ask, placed):
        held = self._blocks_before(block for block in self.leases if self._live(block, ask.at_ms))
        shared = BLOCK * sum(block in held for block in ask.blocks().values())
        covered = [end for end, block in ask.blocks().items() if self._live(block, ask.at_ms)]
        gain = shared - max([0, *covered, *(offset for offset, _, _ in placed[:-1])])
        if 0 < len(placed) < 4 and placed[-1][2] and gain >= max(ask.least, 1) and shared < placed[-1][0]:
            placed.insert(-1, (shared, *placed[-1][1:]))
        return placed

    def _found(self, ask):
        live = super()._found(ask)
        ask.snapshots = {end: max(ttls) for end, ttls in live.items() if ttls and end < len(ask.tokens)}
        usable = self._usable(ask)
        return {end: [ttl for at, ttl in usable.items() if at >= end] for end in ask.blocks()}

    def _usable(self, ask):
        """None past one that has to be made."""
        to_make = [
            offset
            for offset, wanted, _ in ask.breakpoints
            if offset not in ask.snapshots
            and not any(at > offset and ttl >= wanted for at, ttl in ask.snapshots.items())
        ]
        return {at: ttl for at, ttl in ask.snapshots.items() if all(at < offset for offset in to_make)}

    def _must_wait(self, ask):
        coming = [end for end, one in ask.blocks().items() if one in self.pending and end < len(ask.tokens)]
        return any(not ask.is_read(end) for end in ask.blocks() if end <= max(coming, default=0))

    def _reserve(self, ask):
        ask.found = self._found(ask)  # a declined breakpoint is in the way of no read
        self.pending |= {ask.blocks()[end]: id(ask) for end in self.purchases(ask)}

    def _room_taken(self, ask, offset):
        held = self._held_blocks(ask.at_ms)
        blocks = [end for end, block in ask.blocks().items() if end <= offset and block not in held]
        snapshots = [end for end in self.purchases(ask) if end <= offset and end not in ask.snapshots]
        return len(blocks) * BLOCK + len(snapshots) * self.snapshot_tokens

    def _lease(self, block, ttl, at_ms):
        """Only the one that ends last."""
        leases = [(end_ms, own) for own, end_ms in self.leases[block].items()]
        end_ms, ttl = max([*leases, (at_ms + ttl * 1000, ttl)])
        self.leases[block] = {ttl: end_ms}


class SnapshotEngine:
    """Has only what it was told to keep, for only as long."""

    def __init__(self):
        self.blocks, self.snapshots = Counter(), Counter()

    def resumes_at(self, ask, retention):
        blocks, best = ask.blocks(), 0
        named = snapshots_in(retention.renewed + retention.new)
        for end in range(BLOCK, len(ask.tokens), BLOCK):
            has_snapshot = self.snapshots[blocks[end]] > ask.at_ms
            if self.blocks[blocks[end]] <= ask.at_ms or (end in named and not has_snapshot):
                break
            best = end if has_snapshot else best
        return best

    def keep(self, ask, keeps, delay_ms=0):
        for keep in keeps:
            kept = self.snapshots if keep.start == keep.stop else self.blocks
            for end, block in ask.blocks().items():
                if keep.start < end < keep.stop or end == keep.stop:
                    kept[block] = max(kept[block], keep.until_ms + delay_ms)


def snapshots_in(keeps):
    return {keep.stop for keep in keeps if keep.start == keep.stop}
