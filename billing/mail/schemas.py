from datetime import datetime
from typing import Literal

from msgspec import Struct

MailStatus = Literal["queued", "sent", "refused", "expired"]


class Button(Struct, frozen=True):
    """A link to a page of the console. `path` lacks the console's prefix."""

    label: str
    path: str


class Letter(Struct, frozen=True):
    """What a mail says, all in plain text. `document_id` is the invoice or credit note to attach as a PDF."""

    subject: str
    paragraphs: list[str]
    button: Button | None = None
    facts: list[tuple[str, str]] = []
    footnote: str = ""
    document_id: str | None = None


class SingleUseLink(Struct, frozen=True):
    """Has a token added to the path of a letter's button. Whoever has it has read the mail.

    `subject` is what the token stands for, such as a user's id, among those with this `purpose`.
    """

    purpose: str
    subject: str
    expires_at: datetime


class Mail(Struct, frozen=True):
    """A mail to one recipient. It is `sent` once the mail server has taken it.

    One that the server `refused` for good is not tried again, nor is one that `expired` while it waited.
    `error` says why the last try failed, and `link_purpose` what its single-use link is for, if it has one.
    """

    id: str
    kind: str
    tenant_id: str | None
    recipient: str
    subject: str
    status: MailStatus
    error: str | None
    created_at: datetime
    expires_at: datetime
    sent_at: datetime | None
    link_purpose: str | None

    @property
    def has_link(self) -> bool:
        return self.link_purpose is not None
