"""Makes the deliveries of tenants' alert rules, and notes what became of each."""

import base64
from datetime import timedelta

from sqlalchemy import select

from saltgate.billing.alert_rules.checks import addresses_of_users
from saltgate.billing.alert_rules.letters import letter_of
from saltgate.billing.alert_rules.schemas import WebhookSetup
from saltgate.billing.alert_rules.service import SECRET_PREFIX
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import sends_mail
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.mail.service import queue_mail
from saltgate.billing.outbox.messages import DeliveryError, OutboxMessage
from saltgate.billing.outbox.rules import AlertRule, Delivery, DeliveryStatus, alert_rules, deliveries

_RETRIED_FOR = timedelta(days=3)


class RuleSender:
    def __init__(self, database: Database, setup: WebhookSetup) -> None:
        self._database = database
        self._setup = setup

    async def send(self, message: OutboxMessage) -> None:
        async with self._database.read() as tx:
            delivery = await tx.first(deliveries, Delivery, deliveries.c.id == message.subject)
            rule = delivery and await tx.first(alert_rules, AlertRule, alert_rules.c.id == delivery.rule_id)
        if not (delivery and rule):  # the rule was deleted meanwhile
            return
        if rule.url:
            await self._send_webhook(rule.url, delivery)
        else:
            async with self._database.write() as tx:
                await _note(tx, delivery, await _queue_mails(tx, rule, delivery))

    async def _send_webhook(self, url: str, delivery: Delivery) -> None:
        problem = await self._post(url, delivery)
        async with self._database.write() as tx:
            may_retry = delivery.type != "test" and tx.now < delivery.created_at + _RETRIED_FOR
            await _note(tx, delivery, problem, "retrying" if may_retry else "failed")
        if problem and may_retry:
            raise DeliveryError(f"a tenant's webhook: {problem}")

    async def _post(self, url: str, delivery: Delivery) -> str | None:
        """Post the alert, and return what went wrong in words that the tenant may see."""
        from saltgate.billing.outbox.webhooks import post_to_tenant  # slow to import, and seldom needed

        async with self._database.read() as tx:
            its = select(alert_rules.c.encrypted_secret).where(alert_rules.c.id == delivery.rule_id)
            encrypted = await tx.connection.scalar(its)
        try:
            secret = base64.b64decode(self._setup.cipher.decrypt(encrypted or "").removeprefix(SECRET_PREFIX))
        except ConflictError:
            return "The server cannot read this rule's secret. Make a new one, or tell the operator."
        return await post_to_tenant(url, secret, delivery, tx.now, self._setup.allowed_networks)


async def _queue_mails(tx: Transaction, rule: AlertRule, delivery: Delivery) -> str | None:
    """Queue a mail for each address that is still a user's, or return why there is none."""
    if not await sends_mail(tx):
        return "This server sends no mail now."
    if not (recipients := sorted(await addresses_of_users(tx, rule.tenant_id) & set(rule.emails))):
        return "None of the rule's addresses is a user's now."
    if (letter := await letter_of(tx, rule, delivery)) is None:
        return "It was no longer true, so no mail was sent."
    # Named as `mail_tenant` names it, so that nobody gets an event both unasked and from a rule.
    its = select(deliveries.c.occasion).where(deliveries.c.id == delivery.id)
    occasion = f"{rule.tenant_id} {await tx.connection.scalar(its)}"
    for recipient in recipients:
        await queue_mail(tx, delivery.type, recipient, letter, tenant_id=rule.tenant_id, occasion=occasion)
    return None


async def _note(
    tx: Transaction, delivery: Delivery, error: str | None, on_error: DeliveryStatus = "failed"
) -> None:
    status = on_error if error else "delivered"
    await tx.update(deliveries, deliveries.c.id == delivery.id, status=status, error=error, tried_at=tx.now)
