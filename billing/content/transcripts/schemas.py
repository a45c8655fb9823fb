from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

MOST_HOURS = 30 * 24

PassageKind = Literal["text", "reasoning", "call", "tool", "setting", "token_ids", "omitted"]


class Retention(Struct, frozen=True, forbid_unknown_fields=True):
    """How long each of a tenant's transcripts is kept, from its request's end. With null, none is."""

    hours: Annotated[int, Meta(ge=1, le=MOST_HOURS)] | None


class Passage(Struct, frozen=True, omit_defaults=True):
    """A piece of a prompt or reply. `index` is that of its prompt or choice, where there are several.

    A call's `text` is its arguments, and that of a tool, a setting or token ids is JSON. `name` is that of a
    tool, a setting or a message's author. An "omitted" one stands where text was left out for its length.
    """

    kind: PassageKind
    text: str
    role: str | None = None
    name: str | None = None
    call_id: str | None = None
    index: int = 0


class Content(Struct, frozen=True):
    prompt: list[Passage]
    reply: list[Passage]


class Transcript(Struct, frozen=True):
    """What a request asked, and as much of the reply as was generated."""

    request_id: str
    tenant_id: str
    expires_at: datetime
    prompt: list[Passage]
    reply: list[Passage]


class NewTranscript(Struct, frozen=True):
    """A transcript to store. `content` is an encoded `Content`."""

    request_id: str
    tenant_id: str
    began_at: datetime
    ended_at: datetime
    is_batch: bool
    content: bytes


class TranscriptRead(Struct, frozen=True):
    """A reading of a transcript, as its tenant is told of it. `by` is its own key or user, or "operator"."""

    id: str
    request_id: str
    by: str
    created_at: datetime
