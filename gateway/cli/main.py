from typing import Any

import click

from billing.errors import BillingError
from engine.errors import ModelError
from gateway.admission.operations import AdmissionStoreError
from gateway.cli.backups import backup, move, restore
from gateway.cli.bench import bench
from gateway.cli.billing import billing
from gateway.cli.books import audit, reconcile
from gateway.cli.cache import cache
from gateway.cli.demo import demo
from gateway.cli.doctor import doctor
from gateway.cli.evaluate import evaluate
from gateway.cli.exports import export
from gateway.cli.invoices import invoices
from gateway.cli.keys import admin_key, keys
from gateway.cli.maintenance import migrate, prune
from gateway.cli.plans import plans
from gateway.cli.prices import prices
from gateway.cli.replicas import replicas
from gateway.cli.serve import serve
from gateway.cli.tenants import tenants
from gateway.cli.tune import tune
from gateway.cli.users import users
from gateway.errors import ApiError


class _Saltgate(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (AdmissionStoreError, ApiError, BillingError, ModelError) as error:
            raise click.ClickException(str(error)) from error
        except UnicodeEncodeError as error:
            raise click.ClickException(f"{error.object!r} is not valid {error.encoding} text") from error


@click.group(
    cls=_Saltgate,
    commands=[
        serve,
        demo,
        bench,
        tune,
        evaluate,
        tenants,
        keys,
        prices,
        plans,
        invoices,
        billing,
        export,
        cache,
        replicas,
        users,
        admin_key,
        reconcile,
        audit,
        doctor,
        migrate,
        backup,
        restore,
        move,
        prune,
    ],
)
@click.version_option(package_name="saltgate")
def saltgate() -> None:
    """A multi-tenant LLM gateway with its own inference engine and billing."""
