"""An invoice's lines as Stripe's invoice items."""

from typing import NamedTuple

from billing.amounts import Amount
from billing.invoices.schemas import Invoice, Line
from billing.payments.units import chargeable, to_stripe

_MOST_LINES = 248  # Stripe takes 250 items, and two may be needed after the lines


class Item(NamedTuple):
    description: str
    units: int


def units_to_collect(invoice: Invoice) -> int:
    return to_stripe(chargeable(invoice.amount_remaining, invoice.currency), invoice.currency)


def items_of(invoice: Invoice) -> list[Item]:
    """They sum to `units_to_collect`."""
    amounts = [(_describe(line), line.amount) for line in invoice.lines if line.amount]
    if len(amounts) > _MOST_LINES:
        rest = amounts[_MOST_LINES - 1 :]
        summary = f"{len(rest)} more lines of {invoice.number}", Amount.sum(amount for _, amount in rest)
        amounts[_MOST_LINES - 1 :] = [summary]
    carried = invoice.amount_remaining - invoice.total
    amounts.append(("Carried on the balance" if carried > Amount() else "Already paid or credited", carried))
    items = [Item(description, to_stripe(amount, invoice.currency)) for description, amount in amounts]
    items.append(Item("Rounded down", units_to_collect(invoice) - sum(item.units for item in items)))
    return [item for item in items if item.units]


def _describe(line: Line) -> str:
    if line.quantity is None:
        return line.description
    return f"{line.description}: {line.quantity:,} tokens at {line.unit_price} a million"
