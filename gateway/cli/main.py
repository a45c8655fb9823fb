from collections import UserDict
from importlib import import_module
from typing import Any, cast

import click

from saltgate.billing.core.errors import BillingError
from saltgate.engine.errors import ModelError
from saltgate.gateway.admission.operations import AdmissionStoreError
from saltgate.gateway.errors import ApiError

_PLACES = {
    "accounting": "accounting.accounting",
    "admin-key": "keys.admin_key",
    "alert-rules": "alert_rules.alert_rules",
    "audit": "audit.audit",
    "backup": "backups.backup",
    "bench": "bench.bench",
    "billing": "billing.billing",
    "brand": "brand.brand",
    "cache": "cache.cache",
    "confirm-numbers": "backups.confirm_numbers",
    "contracts": "contracts.contracts",
    "costs": "costs.costs",
    "demo": "demo.demo",
    "discounts": "discounts.discounts",
    "distill": "distill.distill",
    "doctor": "doctor.doctor",
    "end-user-budgets": "end_user_budgets.end_user_budgets",
    "eval": "evaluate.evaluate",
    "export": "exports.export",
    "import": "importing.import_from",
    "invoices": "invoices.invoices",
    "keys": "keys.keys",
    "mail": "mail.mail",
    "migrate": "maintenance.migrate",
    "models": "catalog.models",
    "move": "backups.move",
    "payments": "payments.payments",
    "plans": "plans.plans",
    "prices": "prices.prices",
    "prune": "maintenance.prune",
    "reconcile": "maintenance.reconcile",
    "replicas": "replicas.replicas",
    "restore": "backups.restore",
    "serve": "serve.serve",
    "sign-in": "sign_in.sign_in",
    "sign-ups": "sign_ups.sign_ups",
    "tenants": "tenants.tenants",
    "tune": "tune.tune",
    "usage": "usage.usage",
    "users": "users.users",
}


class _Commands(UserDict[str, Any]):
    """Imports a command when it is looked up, so that none waits for the libraries of the others."""

    def __getitem__(self, name: str) -> click.Command:
        module, attribute = self.data[name].split(".")
        return cast(click.Command, getattr(import_module(f"saltgate.gateway.cli.{module}"), attribute))


class _Saltgate(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (AdmissionStoreError, ApiError, BillingError, ModelError) as error:
            raise click.ClickException(str(error)) from error
        except UnicodeEncodeError as error:
            raise click.ClickException(f"{error.object!r} is not valid {error.encoding} text") from error


@click.group(cls=_Saltgate, commands=_Commands(_PLACES))
@click.version_option(package_name="saltgate")
def saltgate() -> None:
    """A multi-tenant LLM gateway with its own inference engine and billing."""
