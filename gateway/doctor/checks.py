"""Runs all the checks."""

from collections.abc import Iterator
from dataclasses import replace

import click

from saltgate.billing.core.errors import BillingError
from saltgate.engine.errors import ModelError
from saltgate.gateway.doctor import database, host, mail, models, redis, remote
from saltgate.gateway.doctor.findings import Check, Finding, Setup
from saltgate.gateway.server.models import without_needless_default

# Each check, with the subject that is reported if it raises an error.
CHECKS: list[tuple[str, Check]] = [
    ("address", host.check_address),
    ("database", database.check_database),
    ("numbers", database.check_numbers),
    ("partitions", database.check_partitions),
    ("redis", redis.check_redis),
    ("folders", host.check_folders),
    ("spool", host.check_spool),
    ("models", models.check_models),
    ("ray", remote.check_ray),
    ("upstreams", remote.check_upstreams),
    ("mail", mail.check_mail),
    ("prices", models.check_prices),
]


def examine(setup: Setup) -> Iterator[Finding]:
    if setup.is_migrated:
        config, engines = without_needless_default(setup.config, dict(setup.engines))
        setup = replace(setup, config=config, engines=engines)
    for subject, check in CHECKS:
        try:
            yield from check(setup)
        except (BillingError, ModelError, OSError, click.ClickException) as error:
            yield Finding("FAIL", subject, str(error))
        except Exception as error:  # noqa: BLE001  (such as a broken torch, which must not hide the other checks)
            yield Finding("FAIL", subject, f"cannot be checked: {type(error).__name__}: {error}")
