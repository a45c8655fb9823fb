from typing import Any

import click
import msgspec

from billing.errors import BillingError
from engine.errors import ModelError
from gateway.cli.accounts import admin_key, keys, tenants
from gateway.cli.prices import prices
from gateway.cli.serve import serve


class _Saltgate(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (BillingError, ModelError, msgspec.ValidationError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Saltgate, commands=[serve, tenants, keys, prices, admin_key])
@click.version_option(package_name="saltgate")
def saltgate() -> None:
    """A multi-tenant LLM gateway with its own inference engine and billing."""
