from collections.abc import Iterable
from typing import Any, NoReturn

import click

from saltgate.billing.core.errors import BillingError
from saltgate.gateway.cli.serve import checked_settings, serve
from saltgate.gateway.cli.settings import config_path
from saltgate.gateway.doctor.findings import Finding, Setup
from saltgate.gateway.embedded import embedded_url

_COLOURS = {"ok": "green", "warn": "yellow", "FAIL": "red"}


class _Doctor(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.ClickException as error:  # a bad value or file is a finding like any other
            _report([Finding("FAIL", "settings", error.format_message())])


@click.command(cls=_Doctor, params=list(serve.params))
def doctor(host: str, port: int, **settings: Any) -> None:
    """Check what `saltgate serve` would need with these settings, and say what to do about each problem.

    It changes nothing, and of a model it downloads only the small files. It exits with 1 if a check fails.
    The server may be running.
    """
    try:
        settings["database_url"] = settings["database_url"] or embedded_url(settings["data_dir"])
        config, models, _ = checked_settings(**settings)
    except (BillingError, click.ClickException) as error:
        _report([Finding("FAIL", "settings", str(error))])

    from saltgate.gateway.doctor.checks import examine  # it loads the models' code

    source = f"with {config_path()}" if config_path().is_file() else "with no saltgate.toml"
    _print(Finding("ok", "settings", f"valid, {source}"))
    _report(examine(Setup(host, port, config, models)))


def _report(findings: Iterable[Finding]) -> NoReturn:
    has_failed = False
    for finding in findings:
        _print(finding)
        has_failed |= finding.level == "FAIL"
    raise SystemExit(int(has_failed))


def _print(finding: Finding) -> None:
    level = click.style(f"{finding.level:4}", fg=_COLOURS[finding.level])
    click.echo(f"{level}  {finding.subject}: {' '.join(finding.text.split())}")
