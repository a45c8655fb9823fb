"""The traffic on which engines are compared, and the speed that each workload measures."""

import asyncio
from dataclasses import dataclass, replace
from typing import Literal, Self

from benchmarks.servers import Endpoint
from benchmarks.timed_replies import STEADY
from saltgate.gateway.bench.load import Target, run_load
from saltgate.gateway.bench.report import Targets, report_of
from saltgate.gateway.bench.traffic import Synthetic

KV_TOKENS = 8192  # enough for any of them

_ANY_TIME = Targets(0, 0)
_SHORTENING = 32


@dataclass(frozen=True)
class Workload:
    """Its speed is in tokens a second: of `input`, of `output`, or of one stream after its first token."""

    measures: Literal["input", "output", "stream"]
    input_tokens: range
    output_tokens: range
    requests: int = 1
    concurrency: int = 1
    target: float | None = None  # for int8, over the best peer

    @property
    def mean_context(self) -> int:
        """The tokens that a decoding step attends to."""
        return self.input_tokens[0] + self.output_tokens[0] // 2

    def shortened(self) -> Self:
        def shorter(lengths: range) -> range:
            return range(-(-lengths[0] // _SHORTENING), -(-lengths[-1] // _SHORTENING) + 1)

        return replace(
            self, input_tokens=shorter(self.input_tokens), output_tokens=shorter(self.output_tokens)
        )

    def run(self, endpoint: Endpoint, model: str, seed: int) -> float:
        lengths = Synthetic(
            input_tokens=self.input_tokens, output_tokens=self.output_tokens, as_token_ids=True
        )
        bodies = [body | STEADY for body in lengths.bodies(self.requests, seed)]
        target = Target(f"{endpoint.url}/v1", endpoint.key, model)
        outcomes = asyncio.run(run_load(target, bodies, concurrency=self.concurrency))
        made = [outcome.tokens and outcome.tokens.output for outcome in outcomes]
        report = report_of(outcomes, _ANY_TIME)
        if report.hit_rate > 0.01 or made != [body["max_tokens"] for body in bodies]:
            raise SystemExit(f"{endpoint.url} did not do the work that was asked: {report}")
        if self.measures == "stream":
            assert report.per_token_ms
            return 1000 / report.per_token_ms.p50
        return report.input_tokens_per_second if self.measures == "input" else report.output_tokens_per_second


def _exactly(tokens: int) -> range:
    return range(tokens, tokens + 1)


WARM_UP = Workload("output", range(64, 129), range(4, 9), requests=3, concurrency=3)
WORKLOADS = {
    "prefill": Workload("input", _exactly(1024), _exactly(1), target=1.5),
    "decode": Workload("stream", _exactly(128), _exactly(96)),
    "long-prefill": Workload("input", _exactly(4096), _exactly(1), target=1.5),
    "chat": Workload("output", range(32, 257), range(32, 161), requests=24, concurrency=16, target=2.2),
    "long-decode": Workload("stream", _exactly(7000), _exactly(96)),
}
