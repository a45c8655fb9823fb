import asyncio
from collections.abc import Sequence

import structlog

from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.database import Database
from saltgate.billing.metering.schemas import Posting
from saltgate.billing.metering.service import post_usage
from saltgate.billing.metering.spending import Spending
from saltgate.billing.metering.spool import Spool

REPLAY_BATCH = 500

_log = structlog.get_logger()


async def replay(database: Database, spool: Spool, postings: Sequence[Posting]) -> Spending:
    """Post some of a spool. A posting that can never be written is set aside, and holds up no other."""
    try:
        async with database.contended_write() as tx:
            return await post_usage(tx, postings, is_replay=True)
    except StoreError:
        raise
    except Exception as error:  # noqa: BLE001  (our fault, or it was pruned, or a restore has lost its tenant)
        if len(postings) > 1:
            half = len(postings) // 2
            first = await replay(database, spool, postings[:half])
            return first | await replay(database, spool, postings[half:])
        _log.error("a record cannot be written", id=postings[0].record.id, exc_info=error)
        await asyncio.to_thread(spool.reject, postings[0])
        return {}


async def replay_orphan(database: Database, spool: Spool) -> None:
    postings = await asyncio.to_thread(spool.read)
    for start in range(0, len(postings), REPLAY_BATCH):
        await replay(database, spool, postings[start : start + REPLAY_BATCH])
    if postings:
        _log.info("replayed the spool of a dead worker", worker=spool.worker_id, records=len(postings))
