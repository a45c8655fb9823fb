"""The settings for Stripe and for alerts."""

import base64
import re

import click

from saltgate.billing.core.urls import checked_http_url
from saltgate.billing.outbox.config import AlertConfig
from saltgate.billing.payments.schemas import StripeConfig
from saltgate.gateway.cli.settings import given_secret

_PREFIX = "whsec_"
_SHORTEST_SECRET = 16


def stripe_config(url: str | None) -> StripeConfig | None:
    key, webhook_secret = given_secret("stripe_key"), given_secret("stripe_webhook_secret")
    if not key:
        if url or webhook_secret:
            raise click.UsageError("--stripe-url and SALTGATE_STRIPE_WEBHOOK_SECRET need SALTGATE_STRIPE_KEY")
        return None
    if not re.fullmatch(r"[sr]k_\w+", key, re.ASCII):
        raise click.UsageError("SALTGATE_STRIPE_KEY must be a secret or restricted key: sk_... or rk_...")
    if webhook_secret and not webhook_secret.startswith(_PREFIX):
        raise click.UsageError(f"SALTGATE_STRIPE_WEBHOOK_SECRET must be a signing secret: {_PREFIX}...")
    return StripeConfig(key, webhook_secret, url and checked_http_url(url, "--stripe-url"))


def alert_config(url: str | None) -> AlertConfig | None:
    text = given_secret("alert_secret")
    if not (url and text):
        if url or text:
            raise click.UsageError(
                "give --alert-url and SALTGATE_ALERT_SECRET, which signs the alerts, together"
            )
        return None
    try:
        secret = base64.b64decode(text.removeprefix(_PREFIX), validate=True)
    except ValueError:
        secret = b""
    if len(secret) < _SHORTEST_SECRET:
        raise click.UsageError(
            f"SALTGATE_ALERT_SECRET must be {_SHORTEST_SECRET} bytes or more in base64, with or without "
            f"{_PREFIX} in front; `openssl rand -base64 32` makes one"
        )
    return AlertConfig(checked_http_url(url, "--alert-url", is_base=False), secret)
