"""The rules of the cache, a block at a time and as plainly as can be. It shares no code with the product."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

BLOCK = 4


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
    declined: bool = False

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
        wanted = [(offset, ttl, False) for offset, ttl in ask.markers]
        if ask.implicit and ask.implicit_ttl and len(wanted) < 4:
            wanted.append((len(ask.tokens), min(ask.implicit_ttl, wanted[-1][1] if wanted else 10**9), True))
        rounded = [(offset // BLOCK * BLOCK, ttl, implicit) for offset, ttl, implicit in wanted]
        ask.breakpoints = [one for one in rounded if one[0] >= max(ask.least, 1)]
        ask.found = {end: self._live(block, ask.at_ms) for end, block in ask.blocks().items()}
        if any(block in self.pending and not ask.is_read(end) for end, block in ask.blocks().items()):
            return False
        for index, (offset, _, implicit) in enumerate(ask.breakpoints):
            if not self._fits(ask, index and ask.breakpoints[index - 1][0], offset, implicit, now_ms):
                ask.breakpoints, ask.declined = ask.breakpoints[:index], True
                break
        self.pending |= dict.fromkeys(ask.writes().values(), id(ask))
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

    def _fits(self, ask, earlier, offset, implicit, now_ms):
        fresh = [end for end in ask.writes() if end <= offset and not ask.found[end]]
        if all(end <= earlier for end in fresh):
            return True
        leased, quota = self.leased(now_ms), self.quotas[ask.tenant]
        if quota is None:
            own, quota = leased[ask.tenant, ask.model], self.pool * self.share
        else:
            own = sum(tokens for (tenant, _), tokens in leased.items() if tenant == ask.tenant)
        pooled = sum(tokens for (_, model), tokens in leased.items() if model == ask.model)
        added = len(fresh) * BLOCK
        return own + added <= (quota / 2 if implicit else quota) and pooled + added <= self.pool

    def _live(self, block, at_ms):
        return [ttl for ttl, expires_ms in self.leases[block].items() if at_ms < expires_ms]

    def _lease(self, block, ttl, at_ms):
        self.leases[block][ttl] = max(self.leases[block].get(ttl, 0), at_ms + ttl * 1000)
