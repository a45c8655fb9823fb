from datetime import timedelta

from saltgate.billing.caching.repository import delete_some_expired_leases
from saltgate.billing.content.batches.files import delete_some_files
from saltgate.billing.content.responses import delete_some_expired
from saltgate.billing.content.transcripts.service import delete_some_expired_transcripts
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.receipts import delete_expired_receipts
from saltgate.billing.sign_up.repository import delete_expired_sign_ups


async def sweep(tx: Transaction, cache_history: timedelta) -> bool:
    """Deletes some of all that has expired, and returns whether there may be more."""
    await delete_expired_receipts(tx)
    await delete_expired_sign_ups(tx)
    has_more = await delete_some_expired_leases(tx, tx.now - cache_history)
    has_more |= await delete_some_expired(tx)
    has_more |= await delete_some_expired_transcripts(tx)
    return await delete_some_files(tx) or has_more
