"""Audit events in words. They follow from the names of actions and fields, so a new action needs no code."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Any

from saltgate.billing.accounts.audit import AuditEvent
from saltgate.billing.accounts.audit_fields import FieldPath, leaves
from saltgate.billing.accounts.audit_names import refers
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import amount_text

_TITLES = {
    **{f"{noun}.cancel_end": f"End of {noun} cancelled" for noun in ("price", "discount", "cost")},
    "admin_key.replace": "Admin key replaced",
    "import.add": "Import recorded",
    "invoice.pay": "Payment recorded",
    "mail.retry": "Mail queued again",
    "mail.test": "Test mail queued",
    "price.create": "Price set",
    "cost.create": "Cost set",
    "sign_up.approve": "Sign-up approved",
    "sign_up.configure": "Sign-up settings changed",
    "sign_up.decline": "Sign-up declined",
    "sign_in_rules.update": "Sign-in rules changed",
    "sign_in_provider.set": "Sign-in provider set",
    "sign_in_provider.remove": "Sign-in provider removed",
    "sign_in_domain.confirm": "Domain confirmed",
    "sign_in_domain.prove": "Domain proven",
    "auto_top_up.set": "Automatic top-up set",
    "auto_top_up.stop": "Automatic top-up stopped",
    "auto_top_up.turn_off": "Automatic top-up turned off",
    "top_up.start": "Top-up started",
    "transcript.retention": "Transcript retention changed",
    "user.bind": "User bound to a provider",
    "user.codes_on": "One-time codes turned on",
    "user.codes_off": "One-time codes turned off",
    "user.codes_reset": "One-time codes reset",
    "user.recover": "Recovery code used",
    "user.recovery_codes": "Recovery codes renewed",
    "user.link": "Password link made",
    "user.password": "Password set",
}
_PARTICIPLES = {
    "update": "changed",
    "read": "read",
    "set": "set",
    "withdraw": "withdrawn",
    "write_off": "written off",
    "sign_out": "signed out",
    "cancel": "cancelled",
}
_LABELS = {
    "tax_id": "tax ID",
    "external_id": "external ID",
    "timezone": "time zone",
    "url": "URL",
    "client_id": "client ID",
    "roles": "role for",
    "implicit_ttl": "implicit TTL",
    "models": "on",
    "upstreams": "upstream",
    "at": "time",
    "hint": "secret's ending",
}
_GROUPS = "limits", "per_million"  # what is in them is clear without their names
_KEYED_BY_NAME = "models", "upstreams", "roles"
_CODES = "role", "default_role", "kind", "status", "billing", "budget", "stripe_collection"
_UNSHOWN = "id", "tenant_id", "currency", "created_at", "fingerprint"
_EMPTY: tuple[object, ...] = None, "", []
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")
# Events of 0.1.0 do not say where their money is.
_EARLY_MONEY = re.compile(
    r"amount|credit_limit|low_balance|included_credit|minimum_spend|per_million|per_hour|\w+_(budget|fee)"
)


def title_of(action: str) -> str:
    """Such as "Key rotated", for `key.rotate`."""
    noun, _, verb = action.partition(".")
    done = _PARTICIPLES.get(verb) or f"{verb.removesuffix('e')}ed"
    return _TITLES.get(action) or f"{noun} {done}".replace("_", " ").capitalize()


@dataclass(frozen=True)
class Wording:
    """Puts one event's fields into words. `names` are by id, and times are shown in `zone`."""

    event: AuditEvent
    names: Mapping[str, str]
    currency: str | None
    zone: tzinfo

    def changes(self) -> list[str]:
        """A line for each field that was set, changed or taken away."""
        new, old = dict(leaves(self.event.details)), dict(leaves(self.event.before))
        lines = []
        for path in (one for one in new | old if one[0] not in _UNSHOWN):
            if change := self._change(path, old.get(path), new.get(path)):
                lines.append(f"{_label(path)} {change}{self._unit(path, new.get(path))}")
        return lines

    def _change(self, path: FieldPath, old: Any, new: Any) -> str | None:
        was, now = self._text(path, old), self._text(path, new)
        if old and self._is_money(path) and (old_currency := self.event.before.get("currency")):
            was += f" {old_currency}" * (old_currency != self.currency)
        if not self.event.details:
            return f"was {was}" if self._is_news(path, old) else None
        if path[0] not in self.event.before:
            is_removal = new is None and self.event.action.endswith(".update") and len(path) < 3
            return now if is_removal or self._is_news(path, new) else None
        return f"{was} to {now}" if was != now else None

    def _is_news(self, path: FieldPath, value: Any) -> bool:
        """Whether a value with nothing to compare it to is worth a line."""
        if path[-1] == "allowed_models":
            return value is not None
        is_the_name = path[-1] in ("name", "email", "model") and value == self.names.get(self.event.target_id)
        return value not in _EMPTY and value is not False and not is_the_name

    def _text(self, path: FieldPath, value: Any) -> str:
        if path[-1] == "allowed_models" and not value:
            return "all models" if value is None else "no model"
        if value in _EMPTY:
            return "none"
        if isinstance(value, list):
            return ", ".join(self._text(path, one) for one in value)
        if isinstance(value, bool):
            return "yes" if value else "no"
        if not isinstance(value, str):
            return f"{value:,}"
        if self._is_money(path):
            return amount_text(Amount(value), self.currency or "")
        if _TIME.fullmatch(value):
            local = datetime.fromisoformat(value).astimezone(self.zone)
            return f"{local.day} {local:%b %Y, %H:%M}"
        if path[-1] in _CODES:
            return value.replace("_", " ")
        return self.names.get(value, value) if refers(path[-1]) else ", ".join(value.splitlines())

    def _unit(self, path: FieldPath, new: Any) -> str:
        if not (self._is_money(path) and self.currency):
            return ""
        unit = f"{self.currency} per million tokens" if "per_million" in path else self.currency
        return f" ({unit})" if new is None and self.event.details else f" {unit}"

    def _is_money(self, path: FieldPath) -> bool:
        if self.event.money_paths is not None:
            return list(path) in self.event.money_paths
        return any(map(_EARLY_MONEY.fullmatch, path)) and "tier_multipliers" not in path


def _label(path: FieldPath) -> str:
    words = [
        step
        if outer in _KEYED_BY_NAME
        else _LABELS.get(step) or re.sub("_id(s?)$", r"\1", step).replace("_", " ")
        for outer, step in zip(("", *path), path, strict=False)
        if step not in _GROUPS or step == path[-1]
    ]
    label = " ".join(words)
    return label[:1].upper() + label[1:]
