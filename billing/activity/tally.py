import asyncio
from contextlib import suppress
from datetime import datetime, timedelta

from billing.accounts.schemas import Caller
from billing.activity.histogram import observe
from billing.activity.repository import save_activity
from billing.activity.schemas import Counts, Quarter, Refusal
from billing.errors import StoreError
from billing.ids import new_id
from billing.metering.rollups import round_down
from billing.metering.schemas import UsageRecord
from billing.store.database import Database

_SAVE_SECONDS = 1
_MINUTE = timedelta(minutes=1)
_MOST_REFUSALS = 2000  # in memory; beyond that they are only counted
_LONGEST_TEXT = 400
_MAY_QUOTE_THE_PROMPT = "invalid_value", "invalid_json", "unsupported_parameter"


class Tally:
    """One worker's counts. They are saved each second, so that neither a reply nor a flood waits on that."""

    def __init__(self, database: Database, worker_id: str) -> None:
        self._database = database
        self._worker_id = worker_id
        self._quarters: dict[tuple[datetime, str], Quarter] = {}
        self._refusals: dict[tuple[datetime, object], Refusal] = {}
        self._changed: set[object] = set()

    def note_record(self, record: UsageRecord) -> None:
        counts, timings = self._counts(record.model), record.timings
        if record.error:
            counts.failures[record.error] = counts.failures.get(record.error, 0) + 1
        elif record.status == "completed" and timings:
            if timings.first_token_ms is not None:
                observe(counts.first_token, timings.first_token_ms)
            if timings.per_token_ms is not None:
                observe(counts.per_token, timings.per_token_ms)

    def note_refusal(
        self, caller: Caller | None, route: str, status: int, code: str, param: str | None, message: str
    ) -> None:
        counts, now = self._counts(""), self._database.clock()
        counts.refusals[code] = counts.refusals.get(code, 0) + 1
        key = round_down(now, _MINUTE), (caller and caller.key.id, route, code)
        if key not in self._refusals and len(self._refusals) < _MOST_REFUSALS:
            self._refusals[key] = Refusal(
                id=new_id("ref", now),
                tenant_id=caller.tenant.id if caller else None,
                key_id=caller.key.id if caller else None,
                route=route,
                status=status,
                code=code,
                param=param and _storable(param),
                message=None if code in _MAY_QUOTE_THE_PROMPT else _storable(message),
                count=0,
                created_at=now,
            )
        if refusal := self._refusals.get(key):
            refusal.count += 1
            self._changed.add(key)

    async def save(self) -> None:
        now, changed, self._changed = self._database.clock(), self._changed, set()
        quarters = [one for key, one in self._quarters.items() if key in changed]
        refusals = [one for key, one in self._refusals.items() if key in changed]
        try:
            if changed:
                async with self._database.write() as tx:
                    await save_activity(tx, quarters, refusals)
        except BaseException:
            self._changed |= changed
            raise
        for rows, current in ((self._quarters, round_down(now)), (self._refusals, round_down(now, _MINUTE))):
            for key in [key for key in rows if key[0] < current and key not in self._changed]:
                del rows[key]  # type: ignore[arg-type]

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            with suppress(StoreError):  # the catalog reports an outage
                await self.save()

    def _counts(self, model: str) -> Counts:
        key = round_down(self._database.clock()), model
        if key not in self._quarters:
            self._quarters[key] = Quarter(key[0], self._worker_id, model, Counts())
        self._changed.add(key)
        return self._quarters[key].counts


def _storable(text: str) -> str:
    """PostgreSQL takes no NUL, and a client can have one quoted."""
    return text[:_LONGEST_TEXT].replace("\0", "").encode(errors="replace").decode()
