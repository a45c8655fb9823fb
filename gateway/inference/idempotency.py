"""`Idempotency-Key`. A claim in the admission store covers a request until its receipt is in the database."""

import hashlib
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import timedelta

import msgspec
from msgspec.structs import replace

from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.metering.receipts import DROPPED_REPLY, find_receipt
from saltgate.billing.metering.repository import get_record
from saltgate.billing.metering.schemas import Receipt, UsageRecord
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.workers.catalog import Catalog
from saltgate.engine.ignored import Ignored
from saltgate.gateway.admission.service import Limiter
from saltgate.gateway.backends.output import Output
from saltgate.gateway.errors import DO_NOT_RETRY, ApiError, database_unavailable
from saltgate.gateway.fairness import requester
from saltgate.gateway.inference.fingerprint import fingerprint_of, first_release_fingerprint_of
from saltgate.gateway.inference.reply import Reply, whole_choices
from saltgate.gateway.inference.request import InferenceRequest, Origin

KEPT_FOR = timedelta(hours=24)
_KEPT_FOR_A_BATCH = timedelta(days=7)  # its line may be looked for only when a stopped server is back

_HEADER = "Idempotency-Key"


class _StoredReply(msgspec.Struct, frozen=True, tag_field="version", tag=1):
    choices: list[Output]
    ignored: list[Ignored] = []


@dataclass
class IdempotencyClaim:
    """A request's sole right to run under its key. It is given up when its `async with` block ends."""

    request_id: str
    tenant_id: str
    key_hash: bytes
    fingerprint: bytes
    _limiter: Limiter
    _is_kept: bool = False

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *exception: object) -> None:
        if not self._is_kept:
            await self._limiter.unclaim(self.request_id, self.tenant_id)

    def keep_until_replayed(self) -> None:
        """Keeps the claim while its receipt is in the spool, where a retry would not find it."""
        self._is_kept = True

    def receipt(self, record: UsageRecord, reply: Reply) -> Receipt | None:
        """What a retry is answered from. A request for which nothing was done has none, and can run again."""
        if record.status != "completed" and record.tokens == Tokens():
            return None
        stored = None
        if reply.is_complete and reply.outputs:
            choices = whole_choices(reply.outputs, reply.choice_count)
            stored = msgspec.msgpack.encode(_StoredReply(choices, reply.omissions.ignored))
        expires_at = record.finished_at + (_KEPT_FOR_A_BATCH if record.tier == "batch" else KEPT_FOR)
        return Receipt(self.tenant_id, self.key_hash, self.fingerprint, record.id, stored, expires_at)


@dataclass(frozen=True)
class Idempotency:
    limiter: Limiter
    catalog: Catalog
    database: Database

    async def claim(self, origin: Origin, request: InferenceRequest) -> IdempotencyClaim | Reply | None:
        """The claim that the request is to run under, or its key's earlier reply, or `None` without a key.

        Raises `ApiError` if the key is in use, or was used and its reply cannot be given.
        """
        if origin.idempotency_key is None:
            return None
        tenant_id, key_hash = origin.caller.tenant.id, hash_of_key(origin.idempotency_key)
        request_id = new_id("req", self.database.clock())
        claim = IdempotencyClaim(request_id, tenant_id, key_hash, fingerprint_of(request), self.limiter)
        # The claim comes first: whoever has it and then finds no receipt knows that nobody else will run.
        is_claimed = await self.limiter.claim(request_id, tenant_id, key_hash.hex())
        async with AsyncExitStack() as unless_it_runs:
            if is_claimed:
                await unless_it_runs.enter_async_context(claim)
            if reply := await self._earlier_reply(claim, request):
                return reply
            if not is_claimed:
                message = f"A request with this {_HEADER} has not been settled yet; try again for its reply."
                retry = {"retry-after": "1"}
                raise ApiError(409, "idempotent_request_running", message, param=_HEADER, headers=retry)
            if origin.objection:
                raise origin.objection
            unless_it_runs.pop_all()
        return claim

    async def _earlier_reply(self, claim: IdempotencyClaim, request: InferenceRequest) -> Reply | None:
        if self.catalog.is_out_of_touch:
            raise database_unavailable()
        async with requester.current().turn("lookup"), self.database.read() as tx:
            if (receipt := await find_receipt(tx, claim.tenant_id, claim.key_hash)) is None:
                return None
            record = await get_record(tx, receipt.request_id)
        if receipt.fingerprint not in (claim.fingerprint, first_release_fingerprint_of(request)):
            message = f"This {_HEADER} was used for a different request, {record.id}; choose a new one."
            raise ApiError(422, "idempotency_key_reused", message, param=_HEADER)
        if receipt.reply is None:
            message = (
                f"The client left {record.id}, which had this {_HEADER}, before it ended. "
                "It was billed as far as it went. To run it again, choose a new key."
            )
            raise ApiError(409, "idempotent_request_cancelled", message, param=_HEADER, headers=DO_NOT_RETRY)
        if receipt.reply == DROPPED_REPLY:
            message = (
                f"{record.id} had this {_HEADER} and was billed, but its reply was dropped to make room for "
                "newer ones. To run it again, choose a new key."
            )
            raise ApiError(409, "idempotent_reply_dropped", message, param=_HEADER, headers=DO_NOT_RETRY)
        return _replay(record, msgspec.msgpack.decode(receipt.reply, type=_StoredReply))


def hash_of_key(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _replay(record: UsageRecord, stored: _StoredReply) -> Reply:
    reply = Reply(
        record.id, record.model, record.created_at, len(stored.choices), tier=record.tier, is_replayed=True
    )
    reply.omissions.add_all(stored.ignored)
    reply.start(replace(record.tokens, output=0))
    for choice in stored.choices:
        reply.put(choice)
    reply.end(record)
    return reply
