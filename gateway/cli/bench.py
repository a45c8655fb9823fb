import os
import sys
from pathlib import Path
from typing import Any

import click

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.urls import checked_http_url
from saltgate.billing.prices.schemas import Rates
from saltgate.gateway.cli.files import check_folder_of, writing
from saltgate.gateway.cli.jobs import print_json
from saltgate.gateway.cli.traffic import LoadOptions, traffic_options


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
    from saltgate.gateway.bench.load import Target  # it loads an HTTP client

    target = Target(checked_http_url(url, "URL"), os.environ.get("SALTGATE_API_KEY", "").strip(), model)
    load = LoadOptions.take_from(traffic)
    if plot_file:
        check_folder_of(plot_file)
    outcomes, report = load.run(target, rates)
    if as_json:
        print_json(report)
    else:
        click.echo("\n".join(report.lines()))
    if plot_file:
        from saltgate.gateway.bench.plot import plot

        with writing(plot_file) as file:
            file.write(plot(outcomes, report.targets).encode())
    sys.exit(bool(report.errors))
