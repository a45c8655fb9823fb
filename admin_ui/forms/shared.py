"""Fields that several forms have."""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from zoneinfo import available_timezones

from saltgate.admin_ui.forms.fields import AllowedModels, Choice, Count, Field, ModelLimitLines, Money
from saltgate.billing.accounts.limits import Limits, TenantLimits
from saltgate.billing.accounts.limits_text import EXAMPLE, LIMIT_NAMES

_COMMON_CURRENCIES = ("USD", "EUR", "GBP", "JPY", "INR")
CURRENCY = Field("currency", "Currency", "An ISO 4217 code.", required=True, suggestions=_COMMON_CURRENCIES)


def limit_fields(currency: str, models: Sequence[str], current: Limits) -> list[Field]:
    def served(typed: str) -> str:
        if (name := typed.strip()) not in (*models, *(current.allowed_models or ()), *(current.models or ())):
            raise ValueError(f"There is no model {name!r}. The models are {', '.join(models) or 'none'}")
        return name

    fields = [
        Count("limits.requests_per_minute", "Requests a minute"),
        Count("limits.tokens_per_minute", "Tokens a minute", "Cache reads do not count."),
        Count("limits.concurrent_requests", "Requests at once"),
        Money(
            "limits.daily_budget", "Daily budget", "For each day, in the billing time zone.", unit=currency
        ),
        Money("limits.monthly_budget", "Monthly budget", "For each billing month.", unit=currency),
        Money("limits.total_budget", "Total budget", "For all time.", unit=currency),
        AllowedModels(
            "limits.allowed_models",
            "Allowed models",
            f"With commas between them. Empty allows all, and “{AllowedModels.NONE}” none.",
            suggestions=models,
            each=served,
            is_wide=True,
        ),
        ModelLimitLines(
            "limits.models",
            "Limits for each model",
            f"A line for each, such as “{EXAMPLE}”. The limits are {LIMIT_NAMES}.",
            model=served,
            is_wide=True,
        ),
    ]
    quota = Count("limits.cache_tokens", "Leased cache tokens", "Empty is a share of each model's pool.")
    weight = Count("limits.weight", "Weight", "Its share of a full engine. Empty is 1.")
    return [*fields, quota, weight] if isinstance(current, TenantLimits) else fields


def reference_field(hint: str) -> Field:
    return Field(
        "reference", "Reference", f"{hint} Each one counts once, however often it is sent.", required=True
    )


def new_reference() -> dict[str, str]:
    """A random initial reference, so that a form which is sent twice moves money once."""
    return {"reference": f"console-{secrets.token_hex(4)}"}


def distinct_labels(names: Mapping[str, str]) -> dict[str, str]:
    """Distinct labels by id, in order of name. Equal names get the end of their ids."""
    counts = Counter(names.values())
    labels = {key: name if counts[name] == 1 else f"{name} ({key[-6:]})" for key, name in names.items()}
    return dict(sorted(labels.items(), key=lambda item: item[1].casefold()))


def tenant_choice(names: Mapping[str, str], blank: str = "All tenants") -> Choice:
    return Choice("tenant_id", "Tenant", options=distinct_labels(names), blank=blank, required=not blank)


@cache
def zone_field(hint: str = "") -> Field:
    names = sorted(name for name in available_timezones() if "/" in name or name == "UTC")
    return Field("timezone", "Time zone", hint, required=True, suggestions=names)
