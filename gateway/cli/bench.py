import os
import sys
from pathlib import Path
from typing import Any

import click
import msgspec

from billing.amounts import Amount, encode_amount
from billing.prices.schemas import Rates
from gateway.cli.files import writing
from gateway.cli.traffic import Load, traffic_options
from gateway.cli.upstreams import checked_http_url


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
@traffic_options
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
    rates: Rates | None,
    plot_file: Path | None,
    as_json: bool,
    **traffic: Any,
) -> None:
    """Load an OpenAI-compatible server, and report its speed, hit rate and cost.

    URL is the base that an SDK takes. SALTGATE_API_KEY is the key. It exits with 1 if a request fails.
    """
    from gateway.bench.load import Target  # the other commands start faster without an HTTP client

    target = Target(checked_http_url(url, "URL"), os.environ.get("SALTGATE_API_KEY", "").strip(), model)
    load = Load.take_from(traffic)
    if plot_file and not os.access(plot_file.resolve().parent, os.W_OK):  # or it would waste the run
        raise click.ClickException(f"cannot write {plot_file}: its folder is missing or read-only")
    outcomes, report = load.run(target, rates)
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
