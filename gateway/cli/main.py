from typing import Any

import click

from saltgate.billing.core.errors import BillingError
from saltgate.engine.errors import ModelError
from saltgate.gateway.admission.operations import AdmissionStoreError
from saltgate.gateway.cli.backups import backup, confirm_numbers, move, restore
from saltgate.gateway.cli.bench import bench
from saltgate.gateway.cli.billing import billing
from saltgate.gateway.cli.cache import cache
from saltgate.gateway.cli.catalog import models
from saltgate.gateway.cli.costs import costs
from saltgate.gateway.cli.demo import demo
from saltgate.gateway.cli.doctor import doctor
from saltgate.gateway.cli.evaluate import evaluate
from saltgate.gateway.cli.exports import export
from saltgate.gateway.cli.importing import import_from
from saltgate.gateway.cli.invoices import invoices
from saltgate.gateway.cli.keys import admin_key, keys
from saltgate.gateway.cli.maintenance import audit, migrate, prune, reconcile
from saltgate.gateway.cli.plans import plans
from saltgate.gateway.cli.prices import prices
from saltgate.gateway.cli.replicas import replicas
from saltgate.gateway.cli.serve import serve
from saltgate.gateway.cli.tenants import tenants
from saltgate.gateway.cli.tune import tune
from saltgate.gateway.cli.users import users
from saltgate.gateway.errors import ApiError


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
        models,
        prices,
        costs,
        plans,
        invoices,
        billing,
        export,
        import_from,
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
        confirm_numbers,
        move,
        prune,
    ],
)
@click.version_option(package_name="saltgate")
def saltgate() -> None:
    """A multi-tenant LLM gateway with its own inference engine and billing."""
