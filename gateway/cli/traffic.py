"""The options that say what load to send."""

import asyncio
import math
import re
import secrets
import sys
from dataclasses import dataclass, fields
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any, BinaryIO, Self

import click
from click.core import ParameterSource

from saltgate.billing.prices.schemas import Rates
from saltgate.gateway.bench.traffic import Body, Synthetic, read_traffic
from saltgate.gateway.cli.settings import together

if TYPE_CHECKING:
    from saltgate.gateway.bench.load import RequestResult, Target
    from saltgate.gateway.bench.report import BenchReport

_USUAL_REQUESTS = 64
_COUNT = click.IntRange(1, 1_000_000)


def _lengths(_context: click.Context, _option: click.Parameter, text: str) -> range:
    if (ends := re.fullmatch(r"([1-9][0-9]{0,6})(?:-([0-9]{1,7}))?", text.strip())) and (
        lengths := range(int(ends[1]), int(ends[2] or ends[1]) + 1)
    ):
        return lengths
    raise click.BadParameter("give a number, or a range such as 32-256")


def _positive(_context: click.Context, _option: click.Parameter, number: float | None) -> float | None:
    if number is not None and not 0 < number < math.inf:
        raise click.BadParameter("give a number above 0")
    return number


traffic_options = together(
    click.option("--requests", "count", type=_COUNT, show_default=f"{_USUAL_REQUESTS}, or all of --traffic"),
    click.option(
        "--concurrency",
        type=click.IntRange(1, 10_000),
        show_default="8, or 1000 with --rate",
        help="The most at once.",
    ),
    click.option("--rate", type=float, callback=_positive, help="Requests a second, arriving at random."),
    click.option(
        "--traffic", type=click.File("rb"), help="JSON Lines of request bodies. Without it, they are made up."
    ),
    click.option(
        "--input-tokens", default="32-256", callback=_lengths, help="Of each prompt, after any prefix."
    ),
    click.option("--output-tokens", default="32-160", callback=_lengths, help="Of each reply."),
    click.option(
        "--prefix-tokens", type=click.IntRange(0, 10**7), default=0, help="Of a beginning that prompts share."
    ),
    click.option("--prefixes", type=_COUNT, default=1, help="How many such beginnings there are."),
    click.option(
        "--token-ids",
        "as_token_ids",
        is_flag=True,
        help="Send exact lengths to Completions, not words to Chat.",
    ),
    click.option("--ignore-eos/--allow-eos", default=True, help="Some servers refuse ignore_eos."),
    click.option(
        "--seed", type=int, show_default="new, so that no earlier run is in the cache", help="Of the prompts."
    ),
    click.option(
        "--first-token-target",
        type=float,
        callback=_positive,
        default=2000,
        metavar="MS",
        help="For goodput.",
    ),
    click.option(
        "--per-token-target", type=float, callback=_positive, default=100, metavar="MS", help="For goodput."
    ),
)


@dataclass(frozen=True)
class LoadOptions:
    bodies: list[Body]
    concurrency: int
    rate: float | None
    first_token_target: float
    per_token_target: float

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> Self:
        """Build it from the values of `traffic_options`, which are removed from `options`."""
        synthetic = {name: options.pop(name) for name in ("seed", *(one.name for one in fields(Synthetic)))}
        bodies, rate = _bodies(options.pop("traffic"), options.pop("count"), synthetic), options.pop("rate")
        concurrency = options.pop("concurrency") or (1000 if rate else 8)
        targets = options.pop("first_token_target"), options.pop("per_token_target")
        return cls(bodies, concurrency, rate, *targets)

    def run(
        self, target: "Target", rates: Rates | None = None
    ) -> tuple[list["RequestResult"], "BenchReport"]:
        from saltgate.gateway.bench.load import run_load  # it loads an HTTP client
        from saltgate.gateway.bench.report import Targets, report_of

        with click.progressbar(
            length=len(self.bodies), label="Requests", show_pos=True, file=sys.stderr
        ) as bar:
            load = run_load(
                target,
                self.bodies,
                concurrency=self.concurrency,
                rate=self.rate,
                on_done=lambda: bar.update(1),
            )
            outcomes = asyncio.run(load)
        return outcomes, report_of(outcomes, Targets(self.first_token_target, self.per_token_target), rates)


def _bodies(traffic: BinaryIO | None, count: int | None, synthetic: dict[str, Any]) -> list[Body]:
    if traffic is None:
        seed = synthetic.pop("seed")
        seed = secrets.randbits(32) if seed is None else seed
        return Synthetic(**synthetic).bodies(count or _USUAL_REQUESTS, seed)
    context = click.get_current_context()
    for option in (one for one in context.command.params if one.name in synthetic):
        if context.get_parameter_source(str(option.name)) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"{option.opts[0]} is for made-up traffic, and cannot go with --traffic")
    bodies = read_traffic(traffic.read())
    return list(islice(cycle(bodies), count or len(bodies)))
