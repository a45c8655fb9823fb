"""An invoice's lines as Stripe's invoice items."""

from typing import NamedTuple

from saltgate.billing.core.amounts import Amount
from saltgate.billing.invoices.schemas import Invoice, InvoiceLine
from saltgate.billing.payments.units import covering, to_stripe
from saltgate.billing.prices.meters import METERS

ALREADY_PAID = "Already paid or credited"
_MOST_LINES = 248  # Stripe takes 250 items, and two may be needed after the lines


class StripeItem(NamedTuple):
    description: str
    units: int


def units_to_collect(invoice: Invoice) -> int:
    """What Stripe is to collect, rounded up to what it can charge. The excess stays on the balance."""
    return to_stripe(covering(invoice.amount_remaining, invoice.currency), invoice.currency)


def items_of(invoice: Invoice) -> list[StripeItem]:
    """The invoice's items, which sum to `units_to_collect`."""
    amounts = [(_describe(line), line.amount) for line in invoice.lines if line.amount]
    if len(amounts) > _MOST_LINES:
        rest = amounts[_MOST_LINES - 1 :]
        summary = f"{len(rest)} more lines of {invoice.number}", Amount.sum(amount for _, amount in rest)
        amounts[_MOST_LINES - 1 :] = [summary]
    carried = invoice.amount_remaining - invoice.total
    amounts.append(("Carried on the balance" if carried > Amount() else ALREADY_PAID, carried))
    items = [StripeItem(description, to_stripe(amount, invoice.currency)) for description, amount in amounts]
    rounding = units_to_collect(invoice) - sum(item.units for item in items)
    items.append(StripeItem("Rounded up, and credited to your balance", rounding))
    return [item for item in items if item.units]


def _describe(line: InvoiceLine) -> str:
    if line.quantity is None:
        return line.description
    if line.meter is None:
        return f"{line.description}: {line.quantity:,} at {line.unit_price}"
    meter = METERS[line.meter]
    return f"{line.description}: {line.quantity:,} {meter.unit} at {line.unit_price} {meter.per_text}"
