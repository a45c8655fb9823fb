import asyncio
import hmac
import time

import structlog

from billing.accounts import credentials
from billing.accounts.repository import admin_key_hash, callers_changed_since
from billing.accounts.schemas import Caller
from billing.errors import StoreError
from billing.prices.book import PriceBook
from billing.prices.repository import prices_changed_since
from billing.store import installation
from billing.store.database import STALL_SECONDS, Database

_REFRESH_SECONDS = 0.4

_log = structlog.get_logger()


class Catalog:
    """A worker's copy of the keys and prices, so that admitting a request reads no database.

    `fixed_admin_hash` is that of an admin key given in the settings, which takes the stored one's place.
    """

    def __init__(self, database: Database, fixed_admin_hash: bytes | None = None) -> None:
        self.prices = PriceBook()
        self._database = database
        self._fixed_admin_hash = fixed_admin_hash
        self._admin_hash: bytes | None = None
        self._callers: dict[bytes, Caller | None] = {}
        self._salt_secret = b""
        self._revision = -1
        self._waiting_since: float | None = None
        self._refreshing = asyncio.Lock()

    @property
    def is_stalled(self) -> bool:
        """While this is true, a key may have been revoked or a price changed without our knowing."""
        return self._waiting_since is not None and time.monotonic() - self._waiting_since > STALL_SECONDS

    def caller(self, secret: str) -> Caller | None:
        return self._callers.get(credentials.hash_secret(secret))

    def is_admin(self, secret: str) -> bool:
        return hmac.compare_digest(credentials.hash_secret(secret), self._admin_hash or b"")

    def cache_salt(self, caller: Caller, subdivision: str) -> bytes:
        return credentials.cache_salt(self._salt_secret, caller.tenant_id, subdivision)

    async def refresh(self) -> None:
        """Take in all that was committed before this call."""
        async with self._refreshing, self._database.read() as tx:
            # Read first: a change that lands during this refresh is then fetched again by the next.
            revision = await installation.current_revision(tx)
            if revision == self._revision:
                return
            self._salt_secret = await installation.salt_secret(tx)
            self._admin_hash = self._fixed_admin_hash or await admin_key_hash(tx)
            self._callers.update(await callers_changed_since(tx, self._revision))
            for price in await prices_changed_since(tx, self._revision):
                self.prices.update(price)
            self._revision = revision

    async def follow(self) -> None:
        """Refresh for ever, often enough that others' changes arrive within a second."""
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            was_current = self._waiting_since is None
            if was_current:
                self._waiting_since = time.monotonic()
            try:
                await self.refresh()
                self._waiting_since = None
            except StoreError as error:
                if was_current:
                    _log.error("database out of reach", cause=str(error))
