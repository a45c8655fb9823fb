from collections.abc import Iterable
from datetime import datetime

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.prices.discounted import discounted
from saltgate.billing.prices.schemas import Discount, Price
from saltgate.billing.prices.timeline import Timeline


class PriceBook:
    """Prices and discounts in memory, to find the price in force without asking the database."""

    def __init__(self, prices: Iterable[Price] = (), discounts: Iterable[Discount] = ()) -> None:
        self._prices: dict[tuple[str, str, str | None], Timeline[Price]] = {}
        self._discounts: dict[str, dict[str | None, Timeline[Discount]]] = {}  # by tenant and model
        self._discounted: dict[tuple[str, Amount], Price] = {}
        for price in prices:
            self.update(price)
        for discount in discounts:
            self.update_discount(discount)

    def update(self, price: Price) -> None:
        self.timeline_of(price).update(price)

    def update_discount(self, discount: Discount) -> None:
        self.timeline_of_discount(discount).update(discount)

    def timeline_of(self, price: Price) -> Timeline[Price]:
        return self._prices.setdefault((price.model, price.currency, price.tenant_id), Timeline())

    def timeline_of_discount(self, discount: Discount) -> Timeline[Discount]:
        return self._discounts.setdefault(discount.tenant_id, {}).setdefault(discount.model, Timeline())

    @property
    def discounted_tenants(self) -> Iterable[str]:
        """The ids of the tenants that have had a discount, or will."""
        return self._discounts.keys()

    def in_force(self, model: str, tenant: Tenant, moment: datetime) -> Price | None:
        """The tenant's own price if it has one, or else the list price in its currency less its discount."""
        return self.paid(model, tenant.currency, tenant.id, moment)

    def paid(self, model: str, currency: str, tenant_id: str | None, moment: datetime) -> Price | None:
        """As `in_force`. Without a tenant, it is the list price."""
        if own := self.latest(model, currency, tenant_id, moment):
            return own
        listed = self.latest(model, currency, None, moment)
        if not (listed and tenant_id in self._discounts and (off := self.discount(tenant_id, model, moment))):
            return listed
        if (price := self._discounted.get(key := (listed.id, off.percent))) is None:
            price = self._discounted[key] = discounted(listed, off.percent)
        return price

    def paid_from(
        self, model: str, currency: str, tenant_id: str | None, start: datetime
    ) -> dict[datetime, Price | None]:
        """What is paid at `start` and at each later moment at which that may change, earliest first."""
        prices = (self._prices.get((model, currency, whose)) for whose in (None, tenant_id))
        discounts = map(self._discounts.get(tenant_id or "", {}).get, (None, model))
        later = {at for one in (*prices, *discounts) if one for at in one.changes() if at > start}
        return {at: self.paid(model, currency, tenant_id, at) for at in (start, *sorted(later))}

    def discount(self, tenant_id: str, model: str | None, moment: datetime) -> Discount | None:
        """The tenant's discount on the model, or else the one on all models."""
        timelines = self._discounts.get(tenant_id, {})
        for scope in (model, None):
            if scope in timelines and (discount := timelines[scope].at(moment)):
                return discount
        return None

    def latest(self, model: str, currency: str, tenant_id: str | None, moment: datetime) -> Price | None:
        """The tenant's own price alone, or the list price."""
        timeline = self._prices.get((model, currency, tenant_id))
        return timeline.at(moment) if timeline else None

    def paid_at_start_of(self, price: Price) -> Price | None:
        """What applies when `price` starts. If that is not in the book, it is the price it would replace."""
        return self.paid(price.model, price.currency, price.tenant_id, price.effective_from)
