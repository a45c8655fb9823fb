from typing import ClassVar, Literal

from msgspec import Struct

from gateway.dialects.conversation import ConversationBuilder


class CacheControl(Struct, frozen=True, forbid_unknown_fields=True):
    USUAL_TTL: ClassVar[str] = "5m"

    type: Literal["ephemeral"] | None = None
    ttl: str | None = None
    scope: str | None = None  # agents ask to share more widely, but a cache is only ever its tenant's


def mark(builder: ConversationBuilder, control: CacheControl | None, path: str) -> None:
    if control:
        ttl = control.USUAL_TTL if control.ttl is None else control.ttl
        builder.mark(ttl, f"{path}.cache_control".lstrip("."))
