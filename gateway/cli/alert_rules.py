from functools import partial

import click

from saltgate.billing.alert_rules import service
from saltgate.billing.alert_rules.schemas import ListedRule
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.outbox.rules import AlertRule, Delivery
from saltgate.gateway.cli.jobs import database_job, database_report, every_page


@click.group("alert-rules")
def alert_rules() -> None:
    """Look after the alerts that tenants set. TENANT is an id, a name or an external id."""


@alert_rules.command("list")
@click.argument("tenant")
@database_report
async def list_rules(tx: Transaction, tenant_id: str) -> list[ListedRule]:
    """List a tenant's rules, each with its last outcome."""
    return await service.list_rules(tx, tenant_id)


@alert_rules.command("deliveries")
@click.argument("tenant")
@database_report
async def list_deliveries(tx: Transaction, tenant_id: str) -> list[Delivery]:
    """List the alerts of a tenant's rules, and what became of each."""
    return await every_page(partial(service.list_deliveries, tx, tenant_id))


@alert_rules.command("test")
@click.argument("tenant")
@click.argument("rule_id")
@database_job
async def send_test(tx: Transaction, tenant_id: str, rule_id: str) -> Delivery:
    """Queue a test, which a running server sends."""
    return await service.send_test(tx, tenant_id, rule_id)


@alert_rules.command("delete")
@click.argument("tenant")
@click.argument("rule_id")
@database_job
async def delete_rule(tx: Transaction, tenant_id: str, rule_id: str) -> AlertRule:
    """Delete a rule, and what it has still to send."""
    return await service.delete_rule(tx, tenant_id, rule_id)
