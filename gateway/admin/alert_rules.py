"""A tenant's own alerts, for its management keys and for the operator."""

from litestar import Router, delete, get, patch, post
from litestar.params import FromPath, JSONBody
from msgspec import UNSET

from saltgate.billing.alert_rules import service
from saltgate.billing.alert_rules.schemas import ListedRule, NewRule, RuleChange, RuleWithSecret
from saltgate.billing.core.store.transaction import Page
from saltgate.billing.outbox.rules import AlertRule, Delivery
from saltgate.gateway.admin.scope import PATH_SCOPE, Db, OneTenant, Warnings
from saltgate.gateway.http.access import NEEDS_MANAGEMENT_KEY
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices


class CreatedRule(RuleWithSecret, frozen=True):
    """A rule with the `secret` that signs its webhooks, which is not shown again. It is null for mail."""

    warnings: Warnings = UNSET


class ChangedRule(AlertRule, frozen=True):
    """A rule as it is after a change."""

    warnings: Warnings = UNSET


@post("/alert-rules")
async def create_alert_rule(
    services: InjectedServices, db: Db, tenant_scope: OneTenant, data: JSONBody[NewRule]
) -> CreatedRule:
    setup = services.billing_jobs.webhook_setup
    return await db.change_with_warnings(CreatedRule, service.create_rule, setup, tenant_scope, data)


@get("/alert-rules")
async def list_alert_rules(db: Db, tenant_scope: OneTenant) -> Page[ListedRule]:
    return Page(await db.read(service.list_rules, tenant_scope), None)


@get("/alert-rules/{rule_id:str}")
async def get_alert_rule(db: Db, tenant_scope: OneTenant, rule_id: FromPath[str]) -> ListedRule:
    return await db.read(service.get_listed_rule, tenant_scope, rule_id)


@patch("/alert-rules/{rule_id:str}")
async def update_alert_rule(
    services: InjectedServices,
    db: Db,
    tenant_scope: OneTenant,
    rule_id: FromPath[str],
    data: JSONBody[RuleChange],
) -> ChangedRule:
    setup = services.billing_jobs.webhook_setup
    return await db.change_with_warnings(ChangedRule, service.update_rule, setup, tenant_scope, rule_id, data)


@post("/alert-rules/{rule_id:str}/rotate", status_code=200)
async def rotate_alert_secret(
    services: InjectedServices, db: Db, tenant_scope: OneTenant, rule_id: FromPath[str]
) -> RuleWithSecret:
    """Sign the rule's webhooks with a new secret from now on."""
    return await db.change(service.rotate_secret, services.billing_jobs.webhook_setup, tenant_scope, rule_id)


@post("/alert-rules/{rule_id:str}/test", status_code=202)
async def send_test_alert(db: Db, tenant_scope: OneTenant, rule_id: FromPath[str]) -> Delivery:
    """Queue an alert of the type `test`. It is tried once, and the rule's `last_delivery` has the outcome."""
    return await db.change(service.send_test, tenant_scope, rule_id)


@delete("/alert-rules/{rule_id:str}", status_code=200)
async def delete_alert_rule(db: Db, tenant_scope: OneTenant, rule_id: FromPath[str]) -> AlertRule:
    return await db.change(service.delete_rule, tenant_scope, rule_id)


@get("/alert-deliveries")
async def list_alert_deliveries(db: Db, tenant_scope: OneTenant, page: InjectedPage) -> Page[Delivery]:
    """The alerts of all the tenant's rules, and what became of each."""
    return await db.read(service.list_deliveries, tenant_scope, page)


_routes = Router(
    "/",
    route_handlers=[
        create_alert_rule,
        list_alert_rules,
        get_alert_rule,
        update_alert_rule,
        rotate_alert_secret,
        send_test_alert,
        delete_alert_rule,
        list_alert_deliveries,
    ],
)
operator_router = Router(
    "/tenants/{tenant_id:str}", route_handlers=[_routes], dependencies=PATH_SCOPE, tags=["Alerts"]
)
# Also for reading, since a webhook's URL may hold a token.
account_router = Router("/", route_handlers=[_routes], opt=NEEDS_MANAGEMENT_KEY)
