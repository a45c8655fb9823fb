"""Mounts the handlers under /admin/v1 for the operator, and under /v1/account for a tenant's keys."""

from collections.abc import Iterator, Mapping
from typing import Any

from litestar import Router
from litestar.connection import ASGIConnection
from litestar.di import Provide
from litestar.handlers import BaseRouteHandler
from litestar.params import QueryParameter
from litestar.utils.signature import ParsedSignature

from saltgate.gateway.admin import (
    account,
    accounting,
    alert_rules,
    audit,
    billing,
    cache,
    contracts,
    costs,
    discounts,
    end_user_budgets,
    end_user_erasure,
    exports,
    health,
    invoices,
    keys,
    mails,
    models,
    payments,
    plans,
    prices,
    replicas,
    requests,
    sign_in,
    sign_ups,
    tenants,
    usage,
    users,
)
from saltgate.gateway.admin.scope import ACCOUNT_SCOPE, OPERATOR_SCOPE
from saltgate.gateway.errors import invalid
from saltgate.gateway.http.access import ANY_KEY, NEEDS_DATABASE, TENANT
from saltgate.gateway.http.bodies import ExactJsonRequest


def _query_names(signature: ParsedSignature, dependencies: Mapping[str, Provide]) -> Iterator[str]:
    """The query parameters that a function takes, itself or through its dependencies."""
    for name, parameter in signature.parameters.items():
        if name in dependencies:
            yield from _query_names(dependencies[name].parsed_fn_signature, dependencies)
        elif isinstance(parameter.kwarg_definition, QueryParameter):
            yield parameter.kwarg_definition.name or name


async def _refuse_unknown_query(
    connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler
) -> None:
    """Refuse unknown query parameters, as a mistyped filter must not quietly give everyone's figures."""
    known = list(_query_names(handler.parsed_fn_signature, handler.resolve_dependencies()))
    for name in connection.query_params:
        if name not in known:
            message = f"There is no parameter {name!r}; this route takes {', '.join(known) or 'none'}."
            raise invalid(name, message)


operator_router = Router(
    "/admin/v1",
    route_handlers=[
        tenants.router,
        keys.router,
        end_user_budgets.operator_router,
        users.router,
        alert_rules.operator_router,
        models.router,
        prices.router,
        discounts.router,
        costs.router,
        requests.operator_router,
        usage.router,
        usage.get_activity,
        end_user_erasure.operator_router,
        cache.operator_router,
        plans.router,
        sign_ups.router,
        contracts.router,
        replicas.router,
        sign_in.router,
        health.get_health,
        invoices.operator_router,
        billing.router,
        mails.router,
        accounting.router,
        exports.get_export,
        exports.get_invoice_export,
        payments.operator_router,
        audit.list_audit_events,
    ],
    dependencies=OPERATOR_SCOPE,
    guards=[_refuse_unknown_query],
    opt=NEEDS_DATABASE,
    request_class=ExactJsonRequest,
)
account_router = Router(
    "/v1/account",
    route_handlers=[
        account.router,
        alert_rules.account_router,
        discounts.tenant_views,
        end_user_budgets.account_router,
        requests.account_router,
        usage.router,
        end_user_erasure.account_router,
        cache.account_router,
        invoices.account_router,
        accounting.router,
        exports.get_export,
        exports.get_invoice_export,
        payments.account_router,
    ],
    dependencies=ACCOUNT_SCOPE,
    guards=[_refuse_unknown_query],
    opt={**TENANT, **ANY_KEY, **NEEDS_DATABASE},
    request_class=ExactJsonRequest,
    tags=["Account"],
)
