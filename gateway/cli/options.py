"""Options that several commands share, and how options become the operator API's bodies."""

from collections.abc import Mapping
from datetime import UTC
from typing import Any, TypeVar

import click

from saltgate.billing.accounts.limits import LimitsByModel
from saltgate.billing.accounts.limits_text import LIMIT_NAMES, parse_model_limits
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.listing import MonthOf
from saltgate.billing.invoices.schemas import StatusFilter
from saltgate.billing.metering.query import parse_time
from saltgate.gateway.cli.settings import choice_of, together
from saltgate.gateway.validation import validated

T = TypeVar("T")

_OFF = "none"
_LIMITS = {
    "requests_per_minute": ("N", "Requests in any 60 seconds."),
    "tokens_per_minute": ("N", "Tokens in any 60 seconds, without cache reads."),
    "concurrent_requests": ("N", "Requests that run at once."),
    "daily_budget": ("AMOUNT", "For each day, in the billing time zone."),
    "monthly_budget": ("AMOUNT", "For each month, in the billing time zone."),
    "total_budget": ("AMOUNT", "For all time."),
    "allowed_models": ("NAME,...", "The only models that it may use."),
}
_OF_TENANTS = {*_LIMITS, "models", "cache_tokens", "weight"}
_REMOVABLE = {
    *_OF_TENANTS,
    *("credit_limit", "expires_at", "ends_at", "plan_id", "low_balance", "legal_name", "address", "email"),
    *("tax_id", "tax_percent", "note", "suspend_after_days_overdue", "external_id", "stripe_customer_id"),
    *("purchase_order", "trial_credit"),
}
_PARAGRAPHS = {"address", "note"}


limit_options = together(
    *(
        click.option(f"--{name.replace('_', '-')}", metavar=f"{metavar}|{_OFF}", help=meaning)
        for name, (metavar, meaning) in _LIMITS.items()
    ),
    click.option(
        "--model-limits",
        "models",
        metavar=f"'NAME: LIMIT=VALUE,...'|{_OFF}",
        multiple=True,
        callback=lambda _context, _option, lines: "\n".join(lines) if lines else None,
        help=f"Limits on one model: {LIMIT_NAMES}. Repeat it for others. Together they replace all models'.",
    ),
)
tenant_limit_options = together(
    limit_options,
    click.option(
        "--cache-tokens", metavar=f"N|{_OFF}", help="Leased tokens. With none, a share of each model's pool."
    ),
    click.option("--weight", metavar=f"N|{_OFF}", help="Its share of a full engine. With none, 1."),
)
invoice_filter_options = together(
    click.option("--status", type=choice_of(StatusFilter), help="Of invoices. `issued` is all but drafts."),
    click.option("--month", metavar="YYYY-MM", help="A billing month."),
    click.option(
        "--by",
        type=choice_of(MonthOf),
        default="issued",
        show_default=True,
        help="Whether an invoice was issued in --month, its period ends in it, or it was voided in it.",
    ),
    click.option("--currency", help="An ISO 4217 code."),
)


def from_options(schema: type[T], options: Mapping[str, str | None], **more: object) -> T:
    """The options that were given, as the operator API's body. "none" is its null."""
    body = body_of(options) | {name: value for name, value in more.items() if value is not None}
    return validated(schema, body, strict=False, keep_nulls=True)


async def api_time(tx: Transaction, name: str, text: str | None) -> str | None:
    """A time with the offset that the API needs. A date or a local time is in the billing time zone."""
    if text is None or _value(name, text) is None:
        return text
    return parse_time(text, (await get_settings(tx)).zone, name).astimezone(UTC).isoformat()


def body_of(options: Mapping[str, str | None]) -> dict[str, Any]:
    body: dict[str, Any] = {}
    for name, text in options.items():
        if text is not None:
            (body.setdefault("limits", {}) if name in _OF_TENANTS else body)[name] = _value(name, text)
    return body


def _value(name: str, text: str) -> object:
    if name in _REMOVABLE and text.strip().lower() == _OFF:
        return None
    if name in _PARAGRAPHS:
        return text.replace("\\n", "\n")
    if name == "models":
        return _model_limits(text)
    return text.split(",") if name == "allowed_models" else text


def _model_limits(text: str) -> LimitsByModel:
    try:
        return parse_model_limits(text)
    except ValueError as error:
        raise InvalidInputError(f"--model-limits: {error}.", param="limits.models") from None
