"""The settings for Stripe, alerts and mail."""

import base64
import re
from email.utils import parseaddr
from urllib.parse import unquote, urlsplit

import click

from saltgate.billing.core.urls import checked_http_url
from saltgate.billing.mail.config import MailConfig
from saltgate.billing.outbox.config import AlertConfig
from saltgate.billing.payments.schemas import StripeConfig
from saltgate.gateway.cli.settings import given_secret, setting, together

_PREFIX = "whsec_"
_SHORTEST_SECRET = 16
_SMTP_PORTS = {"smtp": 587, "smtps": 465}
_SENDER = re.compile(r"[\w.+-]+@[\w-]+(\.[\w-]+)*", re.ASCII)

mail_settings = together(
    setting(
        "--public-url",
        metavar="URL",
        help="The address at which users reach this server. Links are made with it.",
        show_default="none",
    ),
    setting(
        "--smtp-url",
        metavar="URL",
        help="The mail server: smtp://[user:password@]host[:port], or smtps://. It needs --public-url.",
        show_default="no mail is sent",
    ),
    setting(
        "--mail-from",
        metavar="ADDRESS",
        help="The sender of mail, as 'billing@example.com' or 'Name <billing@example.com>'.",
        show_default="noreply at the host of --public-url",
    ),
)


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


def checked_public_url(url: str | None) -> str | None:
    if not url:
        return None
    parts = urlsplit(checked_http_url(url, "--public-url"))
    if parts.path or "@" in parts.netloc:
        raise click.UsageError("--public-url takes no path and no user: write it as https://llm.example.com")
    return f"{parts.scheme}://{parts.netloc.lower()}"


def mail_config(url: str | None, sender: str | None, public_url: str | None) -> MailConfig | None:
    """No error quotes the URL, which may hold a password."""
    if not url:
        if sender:
            raise click.UsageError("--mail-from needs --smtp-url")
        return None
    if not public_url:
        raise click.UsageError("--smtp-url needs --public-url, the address that the links in mails lead to")
    try:
        parts = urlsplit(url.strip())
        port = _SMTP_PORTS[parts.scheme] if parts.port is None else parts.port
        host = (parts.hostname or "").encode("idna").decode()
        has_more = parts.path.strip("/") or parts.query or parts.fragment
        is_valid = parts.scheme in _SMTP_PORTS and host and port and not has_more
    except (KeyError, ValueError):
        is_valid = False
    if not is_valid or bool(parts.username) != bool(parts.password):
        raise click.UsageError(
            "--smtp-url must be smtp://host:port or smtps://host:port, with user:password@ before the host "
            "if the server asks for them; write special characters in those as in a URL, such as %2F for /"
        )
    name, address = parseaddr(sender or f"noreply@{urlsplit(public_url).hostname}")
    if not _SENDER.fullmatch(address):
        raise click.UsageError("--mail-from must be one ASCII address, as in 'Name <billing@example.com>'")
    return MailConfig(
        host=host,
        port=port,
        starts_with_tls=parts.scheme == "smtps",
        username=parts.username and unquote(parts.username),
        password=parts.password and unquote(parts.password),
        sender_address=address,
        sender_name=name,
        public_url=public_url,
    )
