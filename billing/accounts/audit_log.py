"""Reading the audit log: its filters, and each event with its names and its changes in words."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Any, get_args

from msgspec import Struct
from sqlalchemy import ColumnElement, or_

from saltgate.billing.accounts.audit import Action, AuditEvent, audit_events
from saltgate.billing.accounts.audit_names import Named, ids_in, look_up
from saltgate.billing.accounts.audit_words import Wording, title_of
from saltgate.billing.accounts.repository import of_tenant
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import checked_label
from saltgate.billing.core.ids import first_id
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction

ACTIONS: tuple[str, ...] = get_args(Action)
SUBJECTS = sorted({action.partition(".")[0] for action in ACTIONS})


class AuditEntry(Struct, frozen=True):
    """One change. `details` is what was asked for, and `before` what those fields were. Neither has secrets.

    `title` and `changes` say the same for people, with times in the billing time zone. `target_name` is what
    the target was called then. `currency` is that of any amounts.
    """

    id: str
    actor: str
    action: Action
    tenant_id: str | None
    target_id: str
    details: dict[str, Any]
    before: dict[str, Any]
    currency: str | None
    created_at: datetime
    title: str
    changes: list[str]
    actor_name: str
    tenant_name: str | None
    target_name: str | None


@dataclass(frozen=True)
class AuditQuery:
    """`action` may be only the part before the dot. `actor` may be an email address, `cli` or `admin-key`."""

    tenant_id: str | None = None
    action: str | None = None
    actor: str | None = None
    target_id: str | None = None
    start: datetime | None = None
    end: datetime | None = None

    def __post_init__(self) -> None:
        if self.action and self.action not in (*ACTIONS, *SUBJECTS):
            problem = f"takes an action such as key.rotate, or one of {', '.join(SUBJECTS)}"
            raise InvalidInputError.of("action", f"{problem}; not {self.action!r}.")
        if self.start and self.end and self.start >= self.end:
            raise InvalidInputError.of("from", "must be before the end of the range.")

    def conditions(self) -> Iterator[ColumnElement[bool]]:
        event = audit_events.c
        if self.action:
            yield event.action.in_([one for one in ACTIONS if f"{one}.".startswith(f"{self.action}.")])
        if self.actor:
            actor = checked_label(self.actor, "actor")
            starts = [f"user:{actor.lower()}/"] if "@" in actor else [f"{actor}:", f"{actor}@"]
            within = (event.actor.startswith(one, autoescape=True) for one in starts)
            yield or_(event.actor.in_([actor, f"user:{actor.lower()}"]), *within)
        if self.target_id:
            yield event.target_id == checked_label(self.target_id, "target_id")
        if self.start:
            yield event.id >= first_id("aud", self.start)
        if self.end:
            yield event.id < first_id("aud", self.end)


async def list_entries(tx: Transaction, query: AuditQuery, request: PageRequest) -> Page[AuditEntry]:
    where = *await of_tenant(tx, audit_events, query.tenant_id), *query.conditions()
    page, zone = await tx.page(audit_events, AuditEvent, request, *where), (await get_settings(tx)).zone
    current = await look_up(tx, (one for event in page.data for one in _ids_of(event)))
    return Page([_entry(event, current, zone) for event in page.data], page.next_cursor)


def _ids_of(event: AuditEvent) -> set[str]:
    own = {event.target_id, event.tenant_id or "", event.actor.removeprefix("key:")}
    return own | ids_in(event.details, event.before)


def _entry(event: AuditEvent, current: Mapping[str, Named], zone: tzinfo) -> AuditEntry:
    """A thing that had no name in the event, as a draft has none, goes by the one that it has now."""
    names = {one: name for one in _ids_of(event) if one in current and (name := current[one].name)}
    tenant_name = names.get(event.tenant_id or "")
    names |= event.names
    if event.target_id not in names and (given := event.details.get("email") or event.details.get("name")):
        names[event.target_id] = given
    owners = (current[one].currency for one in (event.target_id, event.tenant_id or "") if one in current)
    currency = event.currency or event.details.get("currency") or next(filter(None, owners), None)
    return AuditEntry(
        **{name: getattr(event, name) for name in ("id", "actor", "action", "tenant_id", "target_id")},
        details=event.details,
        before=event.before,
        currency=currency,
        created_at=event.created_at,
        title=title_of(event.action),
        changes=Wording(event, names, currency, zone).changes(),
        actor_name=_actor_name(event.actor, names),
        tenant_name=tenant_name,
        target_name=names.get(event.target_id),
    )


def _actor_name(actor: str, names: Mapping[str, str]) -> str:
    match actor.replace("admin-key@", "admin-key:").partition(":"):
        case "user", _, user:
            email, in_portal, _ = user.rpartition("/ten_")
            return f"{email}, in the portal" if in_portal else user
        case "key", _, key_id:
            return f"The key {names.get(key_id, key_id)}"
        case "admin-key", _, address:
            return f"The admin key, from {address}"
        case "provider", _, issuer:
            return f"A sign-in through {issuer}"
        case "cli", _, user:
            return f"A command of {user}"
    return actor.capitalize()
