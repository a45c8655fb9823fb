"""How members were last seen, and the alerts when that changes."""

from collections.abc import Collection

from saltgate.billing.core.store.installation import lock_installation
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.models import repository
from saltgate.billing.models.repository import member_health
from saltgate.billing.models.schemas import MemberHealth, MemberState
from saltgate.billing.outbox.alerts import AlertType, raise_server_alert

WHOLE_MODEL, PENDING = "", " pending"
"""What stands for a member's name in the rows of a model as a whole and of its next engine. No name can."""


async def note_health(tx: Transaction, model: str, member: str, state: MemberState, detail: str) -> None:
    """Stores what a server has seen. The first to see a member go down or come back raises an alert."""
    await lock_installation(tx)
    before = (await repository.health_of(tx, model)).get((model, member))
    if before and before.state == state:
        return await tx.put(member_health, MemberHealth(model, member, state, detail, before.since))
    await tx.put(member_health, MemberHealth(model, member, state, detail, tx.now))
    if alert_type := _alert_for(member, before.state if before else None, state):
        data = {} if member in (WHOLE_MODEL, PENDING) else {"member": member}
        await raise_server_alert(
            tx, alert_type, model=model, **data, **{"cause": detail} if state == "down" else {}
        )
    return None


async def forget_health(tx: Transaction, model: str, *, but: Collection[str] = ()) -> None:
    await tx.delete(member_health, member_health.c.model == model, member_health.c.member.not_in(but))


async def forget_pending(tx: Transaction, model: str) -> None:
    await tx.delete(member_health, member_health.c.model == model, member_health.c.member == PENDING)


def _alert_for(member: str, before: MemberState | None, state: MemberState) -> AlertType | None:
    if member == PENDING:
        return "model.load_failed" if state == "down" else None
    if state == "down":
        return "member.down" if member else "model.down"
    if (before, state) == ("down", "up"):
        return "member.up" if member else "model.up"
    return None
