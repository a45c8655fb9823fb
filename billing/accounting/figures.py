"""The figures that reports show, and what each event adds to them.

All are linear, so the same rules serve one entry or invoice, and the sum of many.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from saltgate.billing.core.amounts import Amount
from saltgate.billing.ledger.schemas import EntryKind

Figure = Literal[
    "balance",
    "billed",
    "voided",
    "paid",
    "reversed",
    "refunded",
    "credited",
    "written_off",
    "tax",
    "usage",
    "uninvoiced_usage",
    "uninvoiced_promotions",
]
Figures = Mapping[Figure, Amount]

MOVED_BY_USAGE: tuple[Figure, ...] = "usage", "uninvoiced_usage"

# What an entry that adds 1 to the tenant's ledger adds to each figure. An invoice's entries add nothing,
# since the invoice itself is counted.
_SIGNS: Mapping[EntryKind, Mapping[Figure, int]] = {
    "usage": {"usage": -1, "uninvoiced_usage": -1},
    "drafted_credit": {"uninvoiced_usage": -1},
    "payment": {"paid": 1, "balance": -1},
    "credit": {"paid": 1, "balance": -1},
    "refund": {"refunded": -1, "balance": -1},
    "dispute": {"refunded": -1, "balance": -1},
    "credit_note": {"credited": 1, "balance": -1},
    "credit_note_tax": {"credited": 1, "balance": -1, "tax": -1},
    "write_off": {"written_off": 1, "balance": -1},
    "promotion": {"uninvoiced_promotions": 1},
    "promotion_expiry": {"uninvoiced_promotions": 1},
}
_REVERSED_PAYMENT: Mapping[Figure, int] = {"reversed": -1, "balance": -1}


class InvoiceAmounts(NamedTuple):
    total: Amount
    tax: Amount
    usage_cost: Amount
    promotion_used: Amount


def of_entry(kind: EntryKind, change: Amount) -> Figures:
    """`change` is that of one entry, or of several in the same direction."""
    signs = _SIGNS.get(kind, {})
    if "paid" in signs and change < Amount():
        signs = _REVERSED_PAYMENT
    return {figure: change * Amount(sign) for figure, sign in signs.items()}


def of_invoice(invoice: InvoiceAmounts, *, is_voiding: bool) -> Figures:
    issued: Figures = {
        "balance": invoice.total,
        "tax": invoice.tax,
        "uninvoiced_usage": -invoice.usage_cost,
        "uninvoiced_promotions": -invoice.promotion_used,
    }
    if is_voiding:
        return {"voided": invoice.total, **{figure: -amount for figure, amount in issued.items()}}
    return {"billed": invoice.total, **issued}


def added(parts: Iterable[Figures]) -> Figures:
    """The sum of each figure. One that no part has is 0."""
    sums: dict[Figure, Amount] = defaultdict(Amount)
    for part in parts:
        for figure, amount in part.items():
            sums[figure] += amount
    return sums
