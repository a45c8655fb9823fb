import sys
from pathlib import Path
from typing import Any, BinaryIO

import click

from saltgate.billing.core.text import decode_text
from saltgate.engine.config import EngineConfig
from saltgate.gateway.cli.engines import compute_settings
from saltgate.gateway.cli.jobs import print_json
from saltgate.gateway.cli.models import one_model, one_model_setting
from saltgate.gateway.cli.settings import config_option, data_dir_setting


@click.command("eval", context_settings={"show_default": True})
@click.argument("text_file", type=click.File("rb"))
@one_model_setting
@compute_settings
@click.option("--context", type=click.IntRange(min=2), default=1024, help="Tokens that are read together.")
@click.option("--max-tokens", type=click.IntRange(2, 10**7), default=8192, help="Of the text's beginning.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@data_dir_setting
@config_option
def evaluate(
    text_file: BinaryIO,
    model: tuple[str, ...],
    context: int,
    max_tokens: int,
    as_json: bool,
    data_dir: Path,
    **settings: Any,
) -> None:
    """Measure what quantization costs on your own text, against the same model in float32."""
    chosen = one_model(model)
    settings = chosen.settings(settings)
    settings["weights_dir"] = settings["weights_dir"] or str(data_dir / "weights")
    text = decode_text(text_file.read()).replace("\r\n", "\n").replace("\r", "\n")
    config = EngineConfig(model=chosen.source, **settings)

    from saltgate.engine import evaluation  # it loads torch

    windows = evaluation.windows_of(config, text, context, max_tokens)
    with click.progressbar(
        length=2 * len(windows), label="Reading it with both models", file=sys.stderr
    ) as bar:
        result = evaluation.ModelComparison(config, windows, lambda: bar.update(1)).with_served(config)
    if as_json:
        print_json(result)
        return
    change = result.perplexity / result.full_perplexity - 1
    rows = {
        "Served as": result.served,
        "Tokens": f"{result.tokens:,}",
        "KL divergence": f"{result.mean_kl:.4f} on average, {result.p99_kl:.4f} at p99",
        "Top-1 agreement": f"{result.top_1_agreement:.1%}",
        "Perplexity": f"{result.perplexity:,.3f}, against {result.full_perplexity:,.3f} ({change:+.2%})",
    }
    click.echo("\n".join(f"{label:17}{figure}" for label, figure in rows.items()))
