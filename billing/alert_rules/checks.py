"""What an alert rule may say."""

from urllib.parse import urlsplit

from msgspec.structs import replace

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.alert_rules.schemas import WebhookSetup
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_label, checked_positive
from saltgate.billing.core.networks import address_in, may_reach
from saltgate.billing.core.store.installation import sends_mail
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.core.urls import checked_http_url
from saltgate.billing.outbox.rules import AlertRule
from saltgate.billing.users.repository import list_users


async def checked_rule(tx: Transaction, tenant: Tenant, rule: AlertRule, setup: WebhookSetup) -> AlertRule:
    if (rule.url is None) == (not rule.emails):
        raise InvalidInputError("A rule has either a 'url' or 'emails'. For both, make two rules.")
    thresholds = rule.low_balance is not None or rule.monthly_spending or rule.budget_percents
    if not (thresholds or rule.on_invoices or rule.on_payment_problems):
        raise InvalidInputError("This rule would never alert. Give it a threshold, or turn on an event.")
    if rule.low_balance is not None and tenant.spending_cap is None:
        problem = f"{tenant.name} is postpaid and has no credit limit, so its balance is never low."
        tx.warn("no_credit_limit", problem)
    return replace(
        rule,
        name=checked_label(rule.name, "name"),
        url=None if rule.url is None else _checked_url(rule.url, setup),
        emails=rule.emails and await _checked_emails(tx, rule),
        monthly_spending=sorted({checked_positive(one, "monthly_spending") for one in rule.monthly_spending}),
        budget_percents=sorted(set(rule.budget_percents)),
    )


async def addresses_of_users(tx: Transaction, tenant_id: str) -> set[str]:
    """Only those who have joined: anybody's address can be invited."""
    return {user.email for user in await list_users(tx, tenant_id) if user.email and user.joined_at}


def _checked_url(text: str, setup: WebhookSetup) -> str:
    """Refuse early what can never work. Names are checked at each delivery, since their addresses change."""
    url = checked_http_url(text, "'url'", is_base=False, param="url")
    address = address_in(urlsplit(url).hostname or "")
    if address and not may_reach(address, allowed=setup.allowed_networks):
        raise InvalidInputError.of("url", "must lead to a public address.")
    return url


async def _checked_emails(tx: Transaction, rule: AlertRule) -> list[str]:
    if not await sends_mail(tx):
        raise ConflictError("This server sends no mail. Use a webhook.", param="emails")
    emails = {checked_label(one, "emails").lower() for one in rule.emails}
    if strangers := sorted(emails - await addresses_of_users(tx, rule.tenant_id)):
        raise InvalidInputError.of("emails", f"takes only users who have joined; {strangers[0]} is none.")
    return sorted(emails)
