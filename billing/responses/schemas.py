from datetime import datetime

from msgspec import Struct


class StoredResponse(Struct, frozen=True):
    id: str
    tenant_id: str
    input: bytes
    output: bytes
    expires_at: datetime
