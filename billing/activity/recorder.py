import asyncio
from contextlib import suppress
from datetime import datetime, timedelta

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.activity.histogram import observe
from saltgate.billing.activity.repository import save_activity
from saltgate.billing.activity.schemas import ActivityCounts, ActivityRollup, Refusal
from saltgate.billing.core.clock import round_down
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.metering.schemas import UsageRecord

_SAVE_SECONDS = 1
_MINUTE = timedelta(minutes=1)
_MOST_REFUSALS = 2000  # in memory; beyond that they are only counted
_LONGEST_TEXT = 400
_MAY_QUOTE_THE_PROMPT = "invalid_value", "invalid_json", "unsupported_parameter"


class ActivityRecorder:
    """Counts a worker's latencies and errors in memory and saves them each second, so no reply waits."""

    def __init__(self, database: Database, worker_id: str) -> None:
        self._database = database
        self._worker_id = worker_id
        self._rollups: dict[tuple[datetime, str], ActivityRollup] = {}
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
        rollups = [one for key, one in self._rollups.items() if key in changed]
        refusals = [one for key, one in self._refusals.items() if key in changed]
        try:
            if changed:
                async with self._database.write() as tx:
                    await save_activity(tx, rollups, refusals)
        except BaseException:
            self._changed |= changed
            raise
        for rows, current in ((self._rollups, round_down(now)), (self._refusals, round_down(now, _MINUTE))):
            for key in [key for key in rows if key[0] < current and key not in self._changed]:
                del rows[key]  # type: ignore[arg-type]

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            with suppress(StoreError):  # the catalog reports an outage
                await self.save()

    def _counts(self, model: str) -> ActivityCounts:
        key = round_down(self._database.clock()), model
        if key not in self._rollups:
            self._rollups[key] = ActivityRollup(key[0], self._worker_id, model, ActivityCounts())
        self._changed.add(key)
        return self._rollups[key].counts


def _storable(text: str) -> str:
    """Shorten the text, and drop what PostgreSQL refuses, such as a NUL quoted from a client."""
    return text[:_LONGEST_TEXT].replace("\0", "").encode(errors="replace").decode()
