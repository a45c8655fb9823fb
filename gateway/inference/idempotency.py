"""`Idempotency-Key`. A claim in the admission store covers a request until its receipt is in the database."""

import hashlib
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import msgspec
from msgspec.structs import replace

from billing.metering.receipts import find_receipt
from billing.metering.repository import get_record
from billing.metering.schemas import Receipt, UsageRecord
from billing.store.database import Database
from billing.tokens import Tokens
from gateway.backends.output import Output
from gateway.errors import DO_NOT_RETRY, ApiError
from gateway.inference.reply import Reply
from gateway.inference.request import InferenceRequest, Settled

KEPT_FOR = timedelta(hours=24)
_KEPT_FOR_A_BATCH = timedelta(days=7)  # its line may be looked for only when a stopped server is back

_HEADER = "Idempotency-Key"


class _StoredReply(msgspec.Struct, frozen=True, tag_field="version", tag=1):
    choices: list[Output]


@dataclass(frozen=True)
class IdempotencyKey:
    tenant_id: str
    key_hash: bytes
    fingerprint: bytes

    @classmethod
    def of(cls, tenant_id: str, key: str, request: InferenceRequest) -> Self:
        """The fingerprint is of what the request means, so its layout and whether it streams may differ."""
        meaning = msgspec.json.encode(msgspec.to_builtins(request, str_keys=True), order="sorted")
        fingerprint = hashlib.sha256(meaning).digest()
        return cls(tenant_id, hashlib.sha256(key.encode()).digest(), fingerprint)

    @property
    def claim_name(self) -> str:
        return f"{self.tenant_id}:{self.key_hash.hex()}"

    def receipt(self, record: UsageRecord, choices: list[Output] | None) -> Receipt | None:
        """A request for which nothing was done has none, so that it can be tried again."""
        if record.status != "completed" and record.tokens == Tokens():
            return None
        reply = choices and msgspec.msgpack.encode(_StoredReply(choices))
        expires_at = record.finished_at + (_KEPT_FOR_A_BATCH if record.tier == "batch" else KEPT_FOR)
        return Receipt(self.tenant_id, self.key_hash, self.fingerprint, record.id, reply or None, expires_at)

    async def earlier_reply(self, database: Database) -> Reply | None:
        """Raises `ApiError` if the key was used, but its reply cannot be given."""
        async with database.read() as tx:
            if (receipt := await find_receipt(tx, self.tenant_id, self.key_hash)) is None:
                return None
            record = await get_record(tx, receipt.request_id)
        if receipt.fingerprint != self.fingerprint:
            message = f"This {_HEADER} was used for a different request, {record.id}; choose a new one."
            raise ApiError(422, "idempotency_key_reused", message, param=_HEADER)
        if receipt.reply is None:
            message = (
                f"The client left {record.id}, which had this {_HEADER}, before it ended. "
                "It was billed as far as it went. To run it again, choose a new key."
            )
            raise ApiError(409, "idempotent_request_cancelled", message, param=_HEADER, headers=DO_NOT_RETRY)
        return _replay(record, msgspec.msgpack.decode(receipt.reply, type=_StoredReply))


def still_running() -> ApiError:
    message = f"A request with this {_HEADER} has not been settled yet; try again for its reply."
    return ApiError(409, "idempotent_request_running", message, param=_HEADER, headers={"retry-after": "1"})


def _replay(record: UsageRecord, stored: _StoredReply) -> Reply:
    reply = Reply(
        record.id, record.model, record.created_at, len(stored.choices), tier=record.tier, is_replayed=True
    )
    reply.start(replace(record.tokens, output=0))
    *others, last = stored.choices
    for choice in others:
        reply.put(choice)
    reply.put(Settled(last, record))
    return reply
