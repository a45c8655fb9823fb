"""Alerts as webhooks, signed by the Standard Webhooks rules, so that its libraries can check them."""

import base64
import hmac

import httpx
import msgspec

from saltgate.billing.core.store.database import Database
from saltgate.billing.outbox.alerts import Alert, alerts
from saltgate.billing.outbox.config import AlertConfig
from saltgate.billing.outbox.messages import DeliveryError, OutboxMessage

_ANSWER_SECONDS = 10


class AlertSender:
    def __init__(self, database: Database, config: AlertConfig) -> None:
        self._database = database
        self._config = config
        self._http = httpx.AsyncClient(timeout=_ANSWER_SECONDS)

    async def send(self, message: OutboxMessage) -> None:
        async with self._database.read() as tx:
            alert = await tx.get(alerts, Alert, message.subject)
        data = {"tenant_id": alert.tenant_id} | alert.data
        event = {"id": alert.id, "type": alert.type, "timestamp": alert.created_at, "data": data}
        body = msgspec.json.encode(event)
        headers = self._headers(alert.id, int(tx.now.timestamp()), body)
        try:
            async with self._http.stream("POST", self._config.url, content=body, headers=headers) as response:
                if not response.is_success:
                    raise DeliveryError(f"the alert URL answered {response.status_code}", refused=True)
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise DeliveryError(f"cannot reach the alert URL: {cause}") from error
        async with self._database.write() as tx:
            await tx.update(alerts, alerts.c.id == alert.id, delivered_at=tx.now)

    async def close(self) -> None:
        await self._http.aclose()

    def _headers(self, alert_id: str, timestamp: int, body: bytes) -> dict[str, str]:
        signature = hmac.digest(self._config.secret, f"{alert_id}.{timestamp}.".encode() + body, "sha256")
        return {
            "content-type": "application/json",
            "webhook-id": alert_id,
            "webhook-timestamp": str(timestamp),
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
