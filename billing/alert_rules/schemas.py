from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.fields import Label
from saltgate.billing.core.networks import Network
from saltgate.billing.outbox.rules import AlertRule, Delivery

Url = Annotated[str, Meta(max_length=2000)]
Emails = Annotated[list[Label], Meta(max_length=10)]
Amounts = Annotated[list[Amount], Meta(max_length=10)]
Percents = Annotated[list[Annotated[int, Meta(ge=1, le=100)]], Meta(max_length=10)]


@dataclass(frozen=True)
class WebhookSetup:
    """What encrypts the secrets of tenants' webhooks, and the private networks that those may reach."""

    cipher: Cipher
    allowed_networks: Sequence[Network] = ()


class NewRule(Struct, frozen=True, forbid_unknown_fields=True):
    """A rule to make, with either a webhook's `url` or the `emails` of some of the tenant's users.

    It alerts when `low_balance` or less is left to spend, when a month's usage reaches each of
    `monthly_spending`, and when a budget of the tenant or of a key is spent to each of `budget_percents`.
    """

    name: Label = "default"
    url: Url | None = None
    emails: Emails = []
    low_balance: Amount | None = None
    monthly_spending: Amounts = []
    budget_percents: Percents = []
    on_invoices: bool = False
    on_payment_problems: bool = False


class RuleChange(Struct, frozen=True, forbid_unknown_fields=True):
    """A change to a rule. A field that is left out stays as it is, and a list is replaced whole."""

    name: Label | UnsetType = UNSET
    url: Url | UnsetType = UNSET
    emails: Emails | UnsetType = UNSET
    low_balance: Amount | UnsetType | None = UNSET
    monthly_spending: Amounts | UnsetType = UNSET
    budget_percents: Percents | UnsetType = UNSET
    on_invoices: bool | UnsetType = UNSET
    on_payment_problems: bool | UnsetType = UNSET


class RuleWithSecret(AlertRule, frozen=True):
    """A rule with the `secret` that signs its webhooks, which is not shown again. It is null for mail."""

    secret: str | None


class ListedRule(AlertRule, frozen=True):
    """A rule with its newest alert, and what became of that."""

    last_delivery: Delivery | None
