import math
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from saltgate.billing.activity.histogram import Percentiles
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import rounded_to
from saltgate.billing.prices.rate_card import RateCard
from saltgate.billing.prices.schemas import Rates
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.prices.usage import Usage
from saltgate.gateway.bench.load import RequestResult

_COST_PLACES = 10


class Targets(Struct, frozen=True):
    first_token_ms: float
    per_token_ms: float

    def are_met_by(self, outcome: RequestResult) -> bool:
        starts_in_time = outcome.first_token_ms <= self.first_token_ms
        return starts_in_time and (outcome.per_token_ms or 0) <= self.per_token_ms and not outcome.error


class BenchReport(Struct, frozen=True):
    """A run's figures. `goodput` is the requests a second that met the `targets`."""

    completed: int
    errors: dict[str, int]  # counted by their text
    seconds: float
    first_token_ms: Percentiles | None
    per_token_ms: Percentiles | None
    requests_per_second: float
    input_tokens_per_second: float
    output_tokens_per_second: float
    targets: Targets
    within_targets: int
    goodput: float
    hit_rate: float
    cost_per_request: Amount | None
    currency: str | None

    def lines(self) -> list[str]:
        def times(of: Percentiles | None) -> str:
            return f"p50 {of.p50:,.1f}   p95 {of.p95:,.1f}   p99 {of.p99:,.1f} ms" if of else "none"

        failed, targets, cost = sum(self.errors.values()), self.targets, self.cost_per_request
        rows = {
            "Requests": f"{self.completed:,} completed and {failed:,} failed in {self.seconds:,.1f} s",
            "First token": times(self.first_token_ms),
            "Per token": times(self.per_token_ms),
            "Throughput": f"{self.requests_per_second:,.2f} requests, {self.input_tokens_per_second:,.0f} "
            f"input tokens and {self.output_tokens_per_second:,.1f} output tokens a second",
            "Goodput": f"{self.goodput:,.2f} requests a second: {self.within_targets:,} were within "
            f"{targets.first_token_ms:,g} ms and {targets.per_token_ms:,g} ms a token",
            "Cache hit rate": f"{self.hit_rate:.1%} of prompt tokens",
            "Cost per request": "unknown; give --price" if cost is None else f"{cost} {self.currency or ''}",
        }
        commonest = (f"Failed {count:,} times: {text}" for text, count in list(self.errors.items())[:5])
        return [*(f"{label:18}{text}".rstrip() for label, text in rows.items()), *commonest]


def report_of(outcomes: Sequence[RequestResult], targets: Targets, rates: Rates | None = None) -> BenchReport:
    """Sum up a run. Costs are by `rates`, or else as the server told them."""
    done, seconds = [one for one in outcomes if not one.error], max(one.ended for one in outcomes)
    tokens = sum((one.tokens for one in done if one.tokens), Tokens())
    told = [one.cost for one in done if one.cost is not None]
    cost = Amount.sum(told) if len(told) == len(done) else None
    if rates:
        cost = RateCard(rates.by_meter()).cost(Usage.of(tokens))
    within = sum(map(targets.are_met_by, done))
    mean_cost = rounded_to(cost.fraction / len(done), _COST_PLACES) if done and cost is not None else None
    return BenchReport(
        completed=len(done),
        errors=dict(Counter(one.error for one in outcomes if one.error).most_common()),
        seconds=seconds,
        first_token_ms=_percentiles(one.first_token_ms for one in done),
        per_token_ms=_percentiles(one.per_token_ms for one in done),
        requests_per_second=len(done) / seconds,
        input_tokens_per_second=tokens.prompt / seconds,
        output_tokens_per_second=tokens.output / seconds,
        targets=targets,
        within_targets=within,
        goodput=within / seconds,
        hit_rate=tokens.hit_rate,
        cost_per_request=mean_cost,
        currency=done[0].currency if done and not rates else None,
    )


def _percentiles(times: Iterable[float | None]) -> Percentiles | None:
    """The percentiles by nearest rank, so that each is a time that some request really took."""
    ranked = sorted(one for one in times if one is not None)
    ranks = (math.ceil(len(ranked) * percent / 100) for percent in (50, 95, 99))
    return Percentiles(*(ranked[rank - 1] for rank in ranks)) if ranked else None
