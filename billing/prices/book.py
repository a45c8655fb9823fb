from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.prices.schemas import Price


class PriceBook:
    """Prices in memory, to find the one in force without asking the database."""

    def __init__(self, prices: Iterable[Price] = ()) -> None:
        self._histories: dict[tuple[str, str, str | None], list[Price]] = defaultdict(list)  # latest first
        for price in prices:
            self.update(price)

    def update(self, price: Price) -> None:
        history = self._histories[price.model, price.currency, price.tenant_id]
        history[:] = [other for other in history if other.id != price.id]
        if price.withdrawn_at is None:
            history.append(price)
            history.sort(key=lambda entry: (entry.effective_from, entry.id), reverse=True)

    def in_force(self, model: str, tenant: Tenant, moment: datetime) -> Price | None:
        """The tenant's own price if it has one, or else the list price in its currency."""
        return self._own_or_list(model, tenant.currency, tenant.id, moment)

    def replaced_by(self, price: Price) -> Price | None:
        """The price that a new one, which is not in the book yet, would take over from."""
        return self._own_or_list(price.model, price.currency, price.tenant_id, price.effective_from)

    def ttls_ended_by(self, price: Price) -> list[str]:
        """The TTLs that are on sale until `price` takes over, and not after."""
        before = self.replaced_by(price)
        sold = before.per_million.ttls() if before else {}
        return [name for seconds, name in sold.items() if seconds not in price.per_million.ttls()]

    def latest(self, model: str, currency: str, tenant_id: str | None, moment: datetime) -> Price | None:
        for price in self._histories.get((model, currency, tenant_id), ()):
            if price.effective_from <= moment:
                return price
        return None

    def _own_or_list(
        self, model: str, currency: str, tenant_id: str | None, moment: datetime
    ) -> Price | None:
        return self.latest(model, currency, tenant_id, moment) or self.latest(model, currency, None, moment)
