import math
import time
from pathlib import Path
from typing import Any, BinaryIO

import click

from saltgate.engine.config import EngineConfig
from saltgate.gateway.cli.engines import compute_settings
from saltgate.gateway.cli.jobs import print_json
from saltgate.gateway.cli.models import one_model, one_model_setting
from saltgate.gateway.cli.prompt_files import read_prompts
from saltgate.gateway.cli.settings import config_option, data_dir_setting

_SECONDS_A_LINE = 15


def _finite(_context: click.Context, _option: click.Parameter, value: float) -> float:
    if not 0 < value < math.inf:
        raise click.BadParameter(f"{value:g} is not a number above 0")
    return value


@click.command(context_settings={"show_default": True})
@one_model_setting
@click.option("--prompts", type=click.File("rb"), required=True, help="Text, JSON Lines or CSV.")
@click.option("--column", help="The column or key that holds the prompts.", show_default="found by its name")
@click.option(
    "--held-out",
    type=click.File("rb"),
    help="Prompts to measure the head on.",
    show_default="a tenth of --prompts",
)
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="The folder for the head."
)
@click.option("--minutes", default=120.0, callback=_finite, help="The most that it takes, over all its runs.")
@click.option(
    "--disk-gb", default=16.0, callback=_finite, help="The most GiB of hidden states kept in --out."
)
@compute_settings
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@data_dir_setting
@config_option
def distill(
    model: tuple[str, ...],
    prompts: BinaryIO,
    column: str | None,
    held_out: BinaryIO | None,
    out: Path,
    minutes: float,
    disk_gb: float,
    as_json: bool,
    data_dir: Path,
    **settings: Any,
) -> None:
    """Train an EAGLE-3 head that drafts for a model, on the model's own replies to your prompts.

    After an interruption, the same command goes on where it was.
    """
    chosen = one_model(model)
    settings = chosen.settings(settings)
    settings["weights_dir"] = settings["weights_dir"] or str(data_dir / "weights")
    config = EngineConfig(model=chosen.source, **settings)
    conversations, apart = (read_prompts(file, column) if file else [] for file in (prompts, held_out))
    click.echo(
        f"Prompts: {len(conversations):,}. The first is {conversations[0][-1]['content'][:60]!r}.", err=True
    )

    from saltgate.engine.distillation import run  # it loads torch

    result = run.distill(
        config,
        conversations,
        apart,
        out,
        seconds=minutes * 60,
        most_bytes=int(disk_gb * 2**30),
        report=_ProgressLines(minutes),
    )
    if as_json:
        print_json(result)
        return
    measured = result.held_out
    rows = {
        "Trained on": f"{result.tokens:,} tokens of {result.replies:,} replies",
        "Training steps": f"{result.training_steps:,}",
        "Minutes": f"{result.seconds / 60:.1f}",
        "Tokens a step": f"{measured.tokens_a_step:.2f} on {measured.replies} held-out prompts",
        "Drafts accepted": ", ".join(f"{one:.0%}" for one in measured.by_draft) + ", from the first on",
        "Serve it with": f"saltgate serve --model {chosen.source} --speculative eagle3 --draft-model {out}",
    }
    click.echo("\n".join(f"{label:17}{figure}" for label, figure in rows.items()))


class _ProgressLines:
    """Prints whole lines, which read as well in a log as on a terminal."""

    def __init__(self, minutes: float) -> None:
        self._minutes = minutes
        self._stage = ""
        self._printed_at = 0.0

    def __call__(self, stage: str, share: float, done: str) -> None:
        if stage != self._stage or time.monotonic() > self._printed_at + _SECONDS_A_LINE:
            self._stage, self._printed_at = stage, time.monotonic()
            click.echo(f"{share * self._minutes:.1f} of {self._minutes:g} minutes. {stage}: {done}", err=True)
