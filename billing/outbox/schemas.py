from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Literal

from msgspec import Struct

Topic = Literal["alert", "stripe_invoice", "stripe_top_up", "stripe_payment"]


class Message(Struct, frozen=True):
    """Asks that `subject`, an id, be brought up to date. Asking again meanwhile only adds to `version`.

    `failures` counts tries in a row, and `refusals` all those that the other side answered with an error.
    """

    id: str
    topic: Topic
    subject: str
    tenant_id: str | None
    version: int
    failures: int
    refusals: int
    last_error: str | None
    due_at: datetime
    created_at: datetime


# Returns when to look at the subject again, if ever.
Handler = Callable[[Message], Awaitable[datetime | None]]


class DeliveryError(Exception):
    """`refused` says that the other side finished with the request, so it is not still at work on it."""

    def __init__(self, cause: str, *, refused: bool = False) -> None:
        super().__init__(cause)
        self.refused = refused
