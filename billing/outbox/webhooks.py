"""Alerts as webhooks, signed by the Standard Webhooks rules, so that its libraries can check them."""

import asyncio
import base64
import hmac
from collections.abc import Sequence
from datetime import datetime

import httpx
import msgspec

from saltgate.billing.core.networks import Network
from saltgate.billing.core.public_http import NotPublicError, public_client
from saltgate.billing.core.store.database import Database
from saltgate.billing.outbox.alerts import Alert, alerts
from saltgate.billing.outbox.config import AlertConfig
from saltgate.billing.outbox.messages import DeliveryError, OutboxMessage
from saltgate.billing.outbox.rules import Delivery

_ANSWER_SECONDS = 10


class AlertSender:
    """Posts the operator's alerts to its own URL, which may be anywhere."""

    def __init__(self, database: Database, config: AlertConfig) -> None:
        self._database = database
        self._config = config
        self._http = httpx.AsyncClient(timeout=_ANSWER_SECONDS)

    async def send(self, message: OutboxMessage) -> None:
        async with self._database.read() as tx:
            alert = await tx.get(alerts, Alert, message.subject)
        try:
            response = await _post(self._http, self._config.url, self._config.secret, alert, tx.now)
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise DeliveryError(f"cannot reach the alert URL: {cause}") from error
        if not response.is_success:
            raise DeliveryError(f"the alert URL answered {response.status_code}", refused=True)
        async with self._database.write() as tx:
            await tx.update(alerts, alerts.c.id == alert.id, delivered_at=tx.now)

    async def close(self) -> None:
        await self._http.aclose()


async def post_to_tenant(
    url: str, secret: bytes, delivery: Delivery, now: datetime, allowed_networks: Sequence[Network]
) -> str | None:
    """Post a tenant's alert, and return what went wrong in fixed words, since an error may name an address.

    Each post has a client of its own, so that no cookie passes from one tenant's to another's.
    """
    try:
        async with asyncio.timeout(_ANSWER_SECONDS), public_client(allowed_networks) as http:
            response = await _post(http, url, secret, delivery, now)
    except NotPublicError:
        return "The URL's host has no public address."
    except (TimeoutError, httpx.TimeoutException):
        return f"The URL did not answer within {_ANSWER_SECONDS} seconds."
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError):
        return "The connection failed. Check the URL's host, port and certificate."
    return None if response.is_success else f"The URL answered {response.status_code}."


async def _post(
    http: httpx.AsyncClient, url: str, secret: bytes, alert: Alert | Delivery, now: datetime
) -> httpx.Response:
    """Post an alert. The body of the answer is not read."""
    data = {"tenant_id": alert.tenant_id} | alert.data
    body = msgspec.json.encode(
        {"id": alert.id, "type": alert.type, "timestamp": alert.created_at, "data": data}
    )
    timestamp = int(now.timestamp())
    signature = hmac.digest(secret, f"{alert.id}.{timestamp}.".encode() + body, "sha256")
    headers = {
        "content-type": "application/json",
        "webhook-id": alert.id,
        "webhook-timestamp": str(timestamp),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
    async with http.stream("POST", url, content=body, headers=headers) as response:
        return response
