import asyncio
import hmac
import time
from collections.abc import Callable

from saltgate.billing.accounts import credentials, repository
from saltgate.billing.accounts.schemas import Caller, HashedKey, Tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.months import Calendar
from saltgate.billing.core.outage import Outage
from saltgate.billing.core.store import installation
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.end_user_budgets.repository import policies_changed_since
from saltgate.billing.metering.end_user_budgets.schemas import BudgetPolicy
from saltgate.billing.models.repository import models_changed_since
from saltgate.billing.models.schemas import StoredModel
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.repository import discounts_changed_since, prices_changed_since

_REFRESH_SECONDS = 0.4
_OUT_OF_TOUCH_SECONDS = 5


class Catalog:
    """A worker's copy of the tenants, keys, prices, models and calendar, so that admission reads no database.

    `fixed_admin_hash` is that of an admin key given in the settings, which takes the stored one's place.
    """

    def __init__(
        self, database: Database, fixed_admin_hash: bytes | None = None, restore_id: str | None = None
    ) -> None:
        self.prices = PriceBook()
        self.calendar = Calendar()
        self.models: dict[str, StoredModel] = {}
        self.on_models_changed: Callable[[], None] = lambda: None
        self.cache_epochs: dict[str, int] = {}  # of the tenants that were ever purged
        self.budget_policies: dict[str, BudgetPolicy] = {}  # of the tenants whose end users have budgets
        self.database = database
        self._fixed_admin_hash = fixed_admin_hash
        self._restore_id = restore_id
        self._admin_hash: bytes | None = None
        self._tenants: dict[str, Tenant] = {}
        self._keys: dict[str, HashedKey] = {}
        self._key_ids: dict[bytes, str] = {}  # by every hash that a key has had
        self._salt_secret = b""
        self._revision = -1
        self._refreshed_at = 0.0
        self._refreshing = asyncio.Lock()

    @property
    def is_loaded(self) -> bool:
        return self._revision >= 0

    @property
    def age_seconds(self) -> float:
        """Time since the last refresh, in which a key may have been revoked or a price changed unseen."""
        return time.monotonic() - self._refreshed_at

    @property
    def is_out_of_touch(self) -> bool:
        """Whether refreshes have failed for so long that a query would only wait for the database."""
        return self.age_seconds > _OUT_OF_TOUCH_SECONDS

    def caller(self, secret: str) -> Caller | None:
        """The caller with this secret, or `None` if it is unknown, revoked or rotated out."""
        secret_hash = credentials.hash_secret(secret)
        key = self._keys.get(self._key_ids.get(secret_hash, ""))
        if key is None or key.revoked_at or not key.opens_with(secret_hash, self.database.clock()):
            return None
        return Caller(self._tenants[key.tenant_id], key)

    @property
    def timezone(self) -> str:
        """The time zone that the current billing month ends in."""
        return self.calendar.month_of(self.database.clock()).timezone

    def caller_with(self, key_id: str) -> Caller | None:
        """The caller for a key's id, as for the console's key, whose secret nobody has."""
        key = self._keys.get(key_id)
        return Caller(self._tenants[key.tenant_id], key) if key else None

    def latest(self, caller: Caller) -> Caller:
        return Caller(self._tenants[caller.tenant.id], self._keys[caller.key.id])

    def callers(self) -> list[Caller]:
        """A caller for each key, revoked ones too."""
        return [Caller(self._tenants[key.tenant_id], key) for key in self._keys.values()]

    def is_admin(self, secret: str) -> bool:
        return hmac.compare_digest(credentials.hash_secret(secret), self._admin_hash or b"")

    def cache_salt(self, tenant: Tenant, *subdivisions: str) -> bytes:
        return credentials.cache_salt(self._salt_secret, tenant.id, str(tenant.cache_epoch), *subdivisions)

    async def refresh(self) -> None:
        """Take in all that was committed before this call."""
        async with self._refreshing, self.database.poll() as tx:
            # Read first: a change that lands during this refresh is then fetched again by the next.
            revision = await installation.current_revision(tx, self._restore_id)
            if revision != self._revision:
                await self._fetch_changes(tx)
                self._revision = revision
            self._refreshed_at = time.monotonic()

    async def follow(self) -> None:
        """Refresh for ever, often enough that others' changes arrive within a second."""
        outage = Outage("reading the database")
        while True:
            try:
                await self.refresh()
                outage.end()
            except StoreError as error:
                outage.begin(error)
            await asyncio.sleep(_REFRESH_SECONDS)

    async def _fetch_changes(self, tx: Transaction) -> None:
        self._salt_secret = await installation.salt_secret(tx)
        self.calendar = await get_calendar(tx)
        self._admin_hash = self._fixed_admin_hash or await repository.admin_key_hash(tx)
        keys = await repository.keys_changed_since(tx, self._revision)  # first, so each one's tenant is found
        for tenant in await repository.tenants_changed_since(tx, self._revision):
            self._tenants[tenant.id] = tenant.with_limits_in_force()
            if tenant.cache_epoch:
                self.cache_epochs[tenant.id] = tenant.cache_epoch
        for key in keys:
            self._keys[key.id] = key
            self._key_ids |= dict.fromkeys((key.secret_hash, *key.old_secrets), key.id)
        for policy in await policies_changed_since(tx, self._revision):
            if policy.has_budgets:
                self.budget_policies[policy.tenant_id] = policy
            else:
                self.budget_policies.pop(policy.tenant_id, None)
        # First, or one might be applied to a list price that was replaced before it was given.
        discounts = await discounts_changed_since(tx, self._revision)
        for price in await prices_changed_since(tx, self._revision):
            self.prices.update(price)
        for discount in discounts:
            self.prices.update_discount(discount)
        if changed := await models_changed_since(tx, self._revision):
            self.models |= {one.name: one for one in changed}
            self.on_models_changed()
