"""The Stripe client, its idempotency keys and its errors."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

import msgspec
import stripe

from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.outbox.messages import DeliveryError, Handler, OutboxMessage
from saltgate.billing.payments.schemas import StripeConfig

PAGE = 100

_ANSWER_SECONDS = 20
_CLOCKS_MAY_DIFFER_BY = timedelta(days=1)
_NOT_FINISHED = (None, 409, 429)  # no answer, the same request is still running, or it was not begun


class StripeApi:
    def __init__(self, config: StripeConfig) -> None:
        stripe.enable_telemetry = False
        self._http = stripe.HTTPXClient(timeout=_ANSWER_SECONDS)
        self.mode = config.mode
        self.v1 = stripe.StripeClient(
            config.key,
            base_addresses={"api": config.url} if config.url else {},
            http_client=self._http,
            max_network_retries=1,
        ).v1

    async def close(self) -> None:
        await self._http.close_async()  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Attempt:
    """Makes the idempotency keys of one try at a message.

    They stay the same while an outcome is unknown, and change after a refusal, which Stripe would otherwise
    repeat for 24 hours.
    """

    name: str

    @classmethod
    def at(cls, message: OutboxMessage) -> Self:
        return cls(f"{message.id}-{message.refusals}")

    def options(self, *request: object) -> stripe.RequestOptions:
        digest = hashlib.sha256(msgspec.json.encode(request, order="sorted")).hexdigest()
        return {"idempotency_key": f"saltgate-{self.name}-{digest[:32]}"}


def outbox_handler(sync: Handler) -> Handler:
    """Wrap `sync` so that Stripe's errors, and ours about what it was asked, become the outbox's."""

    async def handle(message: OutboxMessage) -> datetime | None:
        try:
            return await sync(message)
        except stripe.StripeError as error:
            raise DeliveryError(describe(error), refused=error.http_status not in _NOT_FINISHED) from error
        except InvalidInputError as error:
            raise DeliveryError(str(error)) from error

    return handle


@contextmanager
def unless_missing() -> Iterator[None]:
    """Ignore the error of a request that names something deleted at Stripe, or another account's."""
    try:
        yield
    except stripe.InvalidRequestError as error:
        if error.code != "resource_missing":
            raise


def describe(error: stripe.StripeError) -> str:
    if error.http_status is None:
        return f"cannot reach Stripe: {error.__cause__!r}"
    return f"Stripe answered {error.http_status}: {error.user_message}"


def created_since(moment: datetime) -> int:
    """A lower bound for Stripe's `created`, with a margin for its clock."""
    return int((moment - _CLOCKS_MAY_DIFFER_BY).timestamp())


def tag_of(thing: stripe.StripeObject, tag: str) -> str:
    return str((thing.to_dict().get("metadata") or {}).get(tag, ""))
