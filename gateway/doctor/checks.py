from collections.abc import Iterator

import click

from billing.errors import BillingError
from engine.errors import ModelError
from gateway.doctor import database, host, models, ray, redis, upstreams
from gateway.doctor.findings import Check, Finding, Setup

# Each with the subject under which it fails if it raises an error.
CHECKS: list[tuple[str, Check]] = [
    ("address", host.check_address),
    ("database", database.check_database),
    ("redis", redis.check_redis),
    ("folders", host.check_folders),
    ("spool", host.check_spool),
    ("models", models.check_models),
    ("ray", ray.check_ray),
    ("upstreams", upstreams.check_upstreams),
    ("prices", models.check_prices),
]


def examine(setup: Setup) -> Iterator[Finding]:
    for subject, check in CHECKS:
        try:
            yield from check(setup)
        except (BillingError, ModelError, OSError, click.ClickException) as error:
            yield Finding("FAIL", subject, str(error))
        except Exception as error:  # noqa: BLE001  (such as a broken torch, which must not hide the other checks)
            yield Finding("FAIL", subject, f"cannot be checked: {type(error).__name__}: {error}")
