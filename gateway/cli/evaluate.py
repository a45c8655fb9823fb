import json
import sys
from pathlib import Path
from typing import Any, BinaryIO, get_args

import click
import msgspec

from engine.config import CacheDType, Device, DType, EngineConfig, KernelChoice, Quantization
from gateway.cli.models import one_model
from gateway.cli.settings import config_option, data_dir_setting, setting
from gateway.config import DEFAULT_MODEL

_CACHE_DTYPE = click.Choice(get_args(CacheDType))


@click.command("eval", context_settings={"show_default": True})
@click.argument("text_file", type=click.File("rb"))
@setting(
    "--model",
    multiple=True,
    help="A hub id, a folder, or a name in saltgate.toml.",
    show_default=f"the file's, or {DEFAULT_MODEL}",
)
@setting("--quantization", type=click.Choice(get_args(Quantization)), help="As for serve.")
@setting("--dtype", type=click.Choice(get_args(DType)), default="auto", help="As for serve.")
@setting("--kv-cache-dtype", type=_CACHE_DTYPE, default="auto", help="As for serve.")
@setting("--key-cache-dtype", type=_CACHE_DTYPE, help="As for serve.")
@setting("--value-cache-dtype", type=_CACHE_DTYPE, help="As for serve.")
@setting(
    "--weights-dir",
    type=click.Path(file_okay=False),
    help="Keeps quantized weights.",
    show_default="weights in the data folder",
)
@setting("--device", type=click.Choice(get_args(Device)), default="auto")
@setting("--kernels", type=click.Choice(get_args(KernelChoice)), default="auto")
@setting("--threads", type=click.IntRange(min=1), show_default="the usable cores")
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
    text, config = _text_of(text_file.read()), EngineConfig(model=chosen.source, **settings)

    from engine import evaluation  # it loads torch

    windows = evaluation.windows_of(config, text, context, max_tokens)
    with click.progressbar(
        length=2 * len(windows), label="Reading it with both models", file=sys.stderr
    ) as bar:
        result = evaluation.Comparison(config, windows, lambda: bar.update(1)).with_served(config)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(result)))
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


def _text_of(content: bytes) -> str:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise click.ClickException("the file is not text in UTF-8 or UTF-16; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
