"""Making, changing, testing and deleting a tenant's alert rules."""

import base64
import secrets
from datetime import timedelta
from typing import TypeVar
from urllib.parse import urlsplit

from msgspec.structs import replace
from sqlalchemy import select

from saltgate.billing.accounts.audit import Action, audit
from saltgate.billing.accounts.audit_counts import count_recent
from saltgate.billing.accounts.repository import get_tenant_locked, of_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.alert_rules.checks import checked_rule
from saltgate.billing.alert_rules.schemas import ListedRule, NewRule, RuleChange, RuleWithSecret, WebhookSetup
from saltgate.billing.core.errors import ConflictError, TooManyAttemptsError
from saltgate.billing.core.fields import with_changes
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.registry import check_all_servers_have
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction, matching, values_of
from saltgate.billing.outbox.messages import outbox
from saltgate.billing.outbox.rules import AlertRule, Delivery, alert_rules, deliveries, queue_delivery

MOST_RULES = 10
MOST_CHANGES_AN_HOUR = 60
SECRET_PREFIX = "whsec_"

_CAN_SEND: tuple[Action, ...] = "alert_rule.create", "alert_rule.update", "alert_rule.test"

WithUrl = TypeVar("WithUrl", NewRule, RuleChange, AlertRule)


async def create_rule(tx: Transaction, setup: WebhookSetup, tenant_id: str, new: NewRule) -> RuleWithSecret:
    tenant = await _paced(tx, tenant_id)
    if len(await tx.all(alert_rules, AlertRule, alert_rules.c.tenant_id == tenant.id)) >= MOST_RULES:
        raise ConflictError(f"A tenant can have {MOST_RULES} alert rules. Delete one first.")
    rule = AlertRule(id=new_id("rule", tx.now), tenant_id=tenant.id, created_at=tx.now, **values_of(new))
    rule, secret = await checked_rule(tx, tenant, rule, setup), new.url and _new_secret()
    await tx.add(alert_rules, rule, encrypted_secret=secret and await _encrypted(tx, setup, secret))
    await audit(tx, "alert_rule.create", tenant.id, rule.id, _without_tokens(new), name=rule.name)
    return RuleWithSecret(**values_of(rule), secret=secret)


async def update_rule(
    tx: Transaction, setup: WebhookSetup, tenant_id: str, rule_id: str, change: RuleChange
) -> AlertRule:
    tenant, before = await _paced(tx, tenant_id), await get_rule(tx, tenant_id, rule_id)
    await tx.save(alert_rules, rule := await checked_rule(tx, tenant, with_changes(before, change), setup))
    asked, was = _without_tokens(change), _without_tokens(before)
    await audit(tx, "alert_rule.update", tenant.id, rule.id, asked, before=was, name=rule.name)
    return rule


async def rotate_secret(tx: Transaction, setup: WebhookSetup, tenant_id: str, rule_id: str) -> RuleWithSecret:
    """Sign with a new secret from now on, also what is still being retried."""
    await get_tenant_locked(tx, tenant_id)
    rule, secret = await get_rule(tx, tenant_id, rule_id), _new_secret()
    if not rule.url:
        raise ConflictError("This rule sends mail, so it has no secret.")
    await tx.update(
        alert_rules, alert_rules.c.id == rule.id, encrypted_secret=await _encrypted(tx, setup, secret)
    )
    await audit(tx, "alert_rule.rotate", rule.tenant_id, rule.id, name=rule.name)
    return RuleWithSecret(**values_of(rule), secret=secret)


async def send_test(tx: Transaction, tenant_id: str, rule_id: str) -> Delivery:
    tenant, rule = await _paced(tx, tenant_id), await get_rule(tx, tenant_id, rule_id)
    data = {"tenant_name": tenant.name, "currency": tenant.currency}
    delivery = await queue_delivery(tx, rule, "test", new_id("test", tx.now), data)
    assert delivery
    await audit(tx, "alert_rule.test", tenant.id, rule.id, name=rule.name)
    return delivery


async def delete_rule(tx: Transaction, tenant_id: str, rule_id: str) -> AlertRule:
    """Delete a rule with its deliveries, also those that are still to be made."""
    await get_tenant_locked(tx, tenant_id)
    rule = await get_rule(tx, tenant_id, rule_id)
    its = deliveries.c.rule_id == rule.id
    queued = outbox.c.topic == "tenant_alert", outbox.c.subject.in_(select(deliveries.c.id).where(its))
    await tx.delete(outbox, *queued)
    await tx.delete(deliveries, its)
    await tx.delete(alert_rules, alert_rules.c.id == rule.id)
    await audit(tx, "alert_rule.delete", tenant_id, rule.id, before=_without_tokens(rule), name=rule.name)
    return rule


async def get_rule(tx: Transaction, tenant_id: str | None, rule_id: str) -> AlertRule:
    return await tx.get(alert_rules, AlertRule, rule_id, *matching(alert_rules, tenant_id=tenant_id))


async def get_listed_rule(tx: Transaction, tenant_id: str, rule_id: str) -> ListedRule:
    return await _listed(tx, await get_rule(tx, tenant_id, rule_id))


async def list_rules(tx: Transaction, tenant_id: str) -> list[ListedRule]:
    rules = await tx.all(alert_rules, AlertRule, *await of_tenant(tx, alert_rules, tenant_id))
    return [await _listed(tx, rule) for rule in rules]


async def list_deliveries(tx: Transaction, tenant_id: str, page: PageRequest) -> Page[Delivery]:
    return await tx.page(deliveries, Delivery, page, *await of_tenant(tx, deliveries, tenant_id))


def origin_of(url: str) -> str:
    """A URL without its password, path and query, any of which may hold a token."""
    parts = urlsplit(url.strip())
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


async def _listed(tx: Transaction, rule: AlertRule) -> ListedRule:
    newest = await tx.all(deliveries, Delivery, deliveries.c.rule_id == rule.id, limit=1)
    return ListedRule(**values_of(rule), last_delivery=next(iter(newest), None))


async def _paced(tx: Transaction, tenant_id: str) -> Tenant:
    """Lock the tenant for a change that can cause a delivery, so that none can use rules to flood others."""
    tenant = await get_tenant_locked(tx, tenant_id)
    if await count_recent(tx, tenant.id, timedelta(hours=1), *_CAN_SEND) >= MOST_CHANGES_AN_HOUR:
        raise TooManyAttemptsError(
            f"A tenant can make, change or test alert rules {MOST_CHANGES_AN_HOUR} times an hour."
        )
    return tenant


async def _encrypted(tx: Transaction, setup: WebhookSetup, secret: str) -> str:
    try:
        await check_all_servers_have(tx, setup.cipher)
    except ConflictError:  # whose words name the operator's hosts
        raise ConflictError(
            "Webhooks need the operator to set SALTGATE_ENCRYPTION_KEY on all hosts."
        ) from None
    return setup.cipher.encrypt(secret)


def _new_secret() -> str:
    return SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


def _without_tokens(fields: WithUrl) -> WithUrl:
    return replace(fields, url=origin_of(fields.url)) if fields.url else fields
