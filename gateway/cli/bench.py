import asyncio
import math
import os
import re
import secrets
import sys
from itertools import cycle, islice
from pathlib import Path
from typing import Any, BinaryIO

import click
import msgspec
from click.core import ParameterSource

from billing.amounts import Amount, encode_amount
from billing.prices.schemas import Rates
from gateway.bench.traffic import Body, Synthetic, read_traffic
from gateway.cli.files import writing
from gateway.cli.upstreams import checked_http_url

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


def _rates(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...] | None) -> Rates | None:
    if not texts:
        return None
    try:
        uncached, read, output = map(Amount.parse, texts)
        return Rates(input=uncached, cache_read=read, output=output)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command(context_settings={"show_default": True})
@click.argument("url", default="http://127.0.0.1:8000/v1")
@click.option("--model", show_default="each line's, or the server's first")
@click.option("--requests", "count", type=_COUNT, show_default=f"{_USUAL_REQUESTS}, or all of --traffic")
@click.option(
    "--concurrency",
    type=click.IntRange(1, 10_000),
    show_default="8, or 1000 with --rate",
    help="The most at once.",
)
@click.option("--rate", type=float, callback=_positive, help="Requests a second, arriving at random.")
@click.option(
    "--traffic", type=click.File("rb"), help="JSON Lines of request bodies. Without it, they are made up."
)
@click.option("--input-tokens", default="32-256", callback=_lengths, help="Of each prompt, after any prefix.")
@click.option("--output-tokens", default="32-160", callback=_lengths, help="Of each reply.")
@click.option(
    "--prefix-tokens", type=click.IntRange(0, 10**7), default=0, help="Of a beginning that prompts share."
)
@click.option("--prefixes", type=_COUNT, default=1, help="How many such beginnings there are.")
@click.option(
    "--token-ids", "as_token_ids", is_flag=True, help="Send exact lengths to Completions, not words to Chat."
)
@click.option("--ignore-eos/--allow-eos", default=True, help="Some servers refuse ignore_eos.")
@click.option(
    "--seed", type=int, show_default="new, so that no earlier run is in the cache", help="Of the prompts."
)
@click.option(
    "--first-token-target", type=float, callback=_positive, default=2000, metavar="MS", help="For goodput."
)
@click.option(
    "--per-token-target", type=float, callback=_positive, default=100, metavar="MS", help="For goodput."
)
@click.option(
    "--price",
    "rates",
    nargs=3,
    callback=_rates,
    metavar="INPUT READ OUTPUT",
    help="For a million tokens, if the server tells no cost.",
)
@click.option(
    "--plot", "plot_file", type=click.Path(dir_okay=False, path_type=Path), help="An HTML file to write."
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def bench(
    url: str,
    model: str | None,
    count: int | None,
    concurrency: int | None,
    rate: float | None,
    traffic: BinaryIO | None,
    first_token_target: float,
    per_token_target: float,
    rates: Rates | None,
    plot_file: Path | None,
    as_json: bool,
    **synthetic: Any,
) -> None:
    """Load an OpenAI-compatible server, and report its speed, hit rate and cost.

    URL is the base that an SDK takes. SALTGATE_API_KEY is the key. It exits with 1 if a request fails.
    """
    from gateway.bench.load import Target, run_load  # the other commands start faster without an HTTP client
    from gateway.bench.report import Targets, report_of

    target = Target(checked_http_url(url, "URL"), os.environ.get("SALTGATE_API_KEY", "").strip(), model)
    bodies = _bodies(traffic, count, synthetic)
    if plot_file and not os.access(plot_file.resolve().parent, os.W_OK):  # or it would waste the run
        raise click.ClickException(f"cannot write {plot_file}: its folder is missing or read-only")
    with click.progressbar(length=len(bodies), label="Requests", show_pos=True, file=sys.stderr) as bar:
        most = concurrency or (1000 if rate else 8)
        outcomes = asyncio.run(
            run_load(target, bodies, concurrency=most, rate=rate, on_done=lambda: bar.update(1))
        )
    report = report_of(outcomes, Targets(first_token_target, per_token_target), rates)
    click.echo(
        msgspec.json.format(msgspec.json.encode(report, enc_hook=encode_amount))
        if as_json
        else "\n".join(report.lines())
    )
    if plot_file:
        from gateway.bench.plot import plot

        with writing(plot_file) as file:
            file.write(plot(outcomes, report.targets).encode())
    sys.exit(bool(report.errors))


def _bodies(traffic: BinaryIO | None, count: int | None, synthetic: dict[str, Any]) -> list[Body]:
    if traffic is None:
        seed = synthetic.pop("seed")
        return Synthetic(**synthetic).bodies(
            count or _USUAL_REQUESTS, secrets.randbits(32) if seed is None else seed
        )
    context = click.get_current_context()
    for option in context.command.params:
        if (
            option.name in synthetic
            and context.get_parameter_source(option.name) is not ParameterSource.DEFAULT
        ):
            raise click.UsageError(f"{option.opts[0]} is for made-up traffic, and cannot go with --traffic")
    bodies = read_traffic(traffic.read())
    return list(islice(cycle(bodies), count or len(bodies)))
