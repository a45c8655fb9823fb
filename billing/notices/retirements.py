"""Tells the tenants that use a model of its retirement."""

from datetime import UTC, datetime, timedelta

from sqlalchemy import ColumnElement, select

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.database import Database
from saltgate.billing.mail.schemas import Button, Letter
from saltgate.billing.mail.service import TRIED_FOR
from saltgate.billing.mail.tables import mails
from saltgate.billing.metering.tables import usage_rollups
from saltgate.billing.metering.throttling import throttled_write
from saltgate.billing.models.repository import models
from saltgate.billing.models.schemas import ModelDefinition, StoredModel
from saltgate.billing.notices.recipients import mail_tenant
from saltgate.billing.outbox.messages import OutboxMessage

_KIND = "model.retirement"
_USED_WITHIN = timedelta(days=30)
_LOOKED_AT_EVERY = timedelta(days=1)


async def announce_retirement(database: Database, message: OutboxMessage) -> datetime | None:
    """Until the date it looks again each day, for tenants that have begun to use the model since."""
    async with database.read() as tx:
        model = (await tx.get(models, StoredModel, message.subject)).in_force
        if model is None or (model.retires_at and model.retires_at < tx.now - TRIED_FOR):
            return None
        told = select(mails.c.tenant_id).where(
            mails.c.kind == _KIND, mails.c.occasion.contains(message.subject)
        )
        recent = usage_rollups.c.model == model.name, usage_rollups.c.start >= tx.now - _USED_WITHIN
        concerned: ColumnElement[bool] = tenants.c.id.in_(told)
        if model.retires_at:
            concerned |= tenants.c.id.in_(select(usage_rollups.c.tenant_id).where(*recent))
        addressed, now = await tx.all(tenants, Tenant, concerned), tx.now
    occasion = f"{message.subject} {message.id} {message.version}"  # which changes with the retirement
    for tenant in addressed:
        async with throttled_write(database) as tx:
            await mail_tenant(tx, _KIND, tenant, _letter(model, tenant, now), occasion)
    return now + _LOOKED_AT_EVERY if model.retires_at and model.retires_at > now else None


def _letter(model: ModelDefinition, tenant: Tenant, now: datetime) -> Letter:
    if model.retires_at is None:
        return Letter(f"The retirement of {model.name} is cancelled", [f"{tenant.name} can go on using it."])
    when, verb = model.retires_at.astimezone(UTC), "was retired" if model.is_retired(now) else "retires"
    then = "From then, requests for it are refused."
    if model.successor and tenant.with_limits_in_force().limits.allows(model.successor):
        then = f"Its successor is {model.successor}, which has prices of its own. Try it now."
    return Letter(
        f"{model.name} {verb} on {when:%Y-%m-%d}",
        [f"{tenant.name} has used {model.name}, which {verb} on {when:%Y-%m-%d at %H:%M} UTC.", then],
        Button("See the models and prices", "/prices"),
    )
