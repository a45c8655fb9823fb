"""A prompt of a model that sells leases, when an upstream serves it in the engine's place."""

from saltgate.billing.caching.quotas import WritePlan
from saltgate.billing.caching.schemas import CacheMiss, CachePosting, CacheReport
from saltgate.billing.prices.tokens import Tokens
from saltgate.gateway.backends.interface import BackendUsage
from saltgate.gateway.leases.charge import BilledPrompt, CacheCharge
from saltgate.gateway.leases.prompt import LeasedPrompt
from saltgate.gateway.leases.store import LeaseStore

_DECLINED = CacheMiss("declined", "The model could not keep this prompt just now, so nothing was written.")


class ReadOnlyClaim:
    """It writes no lease. What the tenant has paid to keep is still billed as a read, and is renewed.

    The upstream has the prompt as at most `most_tokens`.
    """

    _charge: CacheCharge  # once it is acquired

    def __init__(self, prompt: LeasedPrompt, store: LeaseStore, most_tokens: int, *, is_marked: bool) -> None:
        self.dearest = Tokens(uncached=most_tokens)
        self._prompt = prompt
        self._store = store
        self._is_marked = is_marked
        self._stops: list[int] = []
        self._has_started = False

    async def expected_reads(self, reused: int) -> int:
        return reused

    async def acquire(self, hold_id: str) -> None:
        coverage = await self._store.find(self._prompt.prefix)
        self._stops = [segment.stop for segment in coverage.segments]
        self._charge = CacheCharge(self._prompt, WritePlan([]), coverage, self._store.now())

    def prompt_started(self, reused: int | None) -> None:
        self._has_started = True
        if self._charge.renewal:
            self._store.grant(self._prompt.terms.request_id, self._charge.renewal)

    def prompt_computed(self) -> None:
        pass

    def release(self) -> None:
        pass

    def bill(self, usage: BackendUsage) -> BilledPrompt:
        if not self._has_started:
            return BilledPrompt.as_reported(usage)
        total, renewal = usage.computed_tokens + usage.reused_tokens, self._charge.renewal
        leased = sum(
            one.size for one in self._charge.classify(reused=0, done=self._prompt.length) if one.is_leased
        )
        reads = min(max(leased, usage.reused_tokens), total)
        return BilledPrompt(
            Tokens(total - reads, reads, output=usage.output_tokens),
            CacheReport(usage.reused_tokens, reads, {}, _DECLINED if self._is_marked else None),
            CachePosting(renewal, self._stops, None) if renewal else None,
        )
