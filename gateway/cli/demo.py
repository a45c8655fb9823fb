import asyncio
import shlex
import tempfile
from pathlib import Path

import click
import platformdirs
import structlog

from saltgate.billing.core.clock import system_clock
from saltgate.gateway.embedded import embedded_database_url
from saltgate.gateway.store import migrate


@click.command()
@click.option(
    "--data-dir",  # no setting: the variable and saltgate.toml name the real data
    type=click.Path(file_okay=False, path_type=Path),
    default=platformdirs.user_data_path("saltgate-demo"),
    show_default=True,
    help="A folder that is new or empty.",
)
@click.option("--days", type=click.IntRange(1, 365), default=90, show_default=True, help="Up to today.")
def demo(data_dir: Path, days: int) -> None:
    """Fill a separate data folder with synthetic tenants and traffic, to look around the console."""
    from saltgate.gateway.demo.history import DemoHistory  # it loads the request path

    # A line of the log would break the progress bar.
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    folder = data_dir.expanduser().resolve()
    serve = f"saltgate serve --data-dir {shlex.quote(str(folder))}"
    try:
        if folder.exists() and any(folder.iterdir()):
            raise click.ClickException(
                f"{folder} is not empty. Choose another --data-dir, or if it holds a demo, run: {serve}"
            )
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Moved into place at the end, so that Ctrl-C leaves no half of a demo.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            migrate(url := embedded_database_url(unfinished := Path(scratch) / "demo", announce=False))
            history = DemoHistory(url, system_clock(), days)
            with click.progressbar(length=days, label=f"Billing {days} synthetic days") as bar:
                asyncio.run(history.simulate(lambda: bar.update(1)))
            unfinished.replace(folder)
    except OSError as error:
        raise click.ClickException(f"cannot use the data folder {folder}: {error}") from error
    click.echo(
        f"Made {history.requests:,} synthetic requests. This prints a link to their console:\n\n  {serve}\n"
    )
