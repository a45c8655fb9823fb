"""What a document says, as text. The HTML and the PDF only lay it out, so they cannot disagree."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from saltgate.billing.accounts.settings import Party
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import amount_text, money_text
from saltgate.billing.invoices.funds import net_settlements
from saltgate.billing.invoices.schemas import CreditNote, Invoice, InvoiceLine, Settlement, Statement
from saltgate.billing.prices.meters import METERS, TOKEN_CLASSES

Pairs = list[tuple[str, str]]

_MARKS = {"preview": "Preview", "draft": "Draft", "void": "Void"}
_SETTLED_BY = {"payment": "Payment", "credit_note": "Credit note {number}", "write_off": "Written off"}


@dataclass(frozen=True)
class Column:
    heading: str
    share: int  # of the width
    is_number: bool = False


@dataclass(frozen=True)
class Summary:
    """A small table whose last row is the result of those before it."""

    heading: str
    rows: Pairs


@dataclass(frozen=True, kw_only=True)
class DocumentContent:
    title: str
    number: str | None
    mark: str | None = None
    made_at: datetime
    facts: Pairs
    parties: dict[str, list[str]]
    columns: list[Column]
    rows: list[list[str]]
    totals: Pairs
    summaries: list[Summary] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.title} {self.number or str(self.mark).lower()}"


def as_issued(invoice: Invoice) -> Invoice:
    """The invoice without what has settled it since, so that its document has the same bytes as at first."""
    if not invoice.number:
        return invoice
    return replace(
        invoice,
        amount_remaining=invoice.amount_due,
        settlements=[Settlement("carried", None, None, invoice.paid_from_balance, None)],
        due_at=invoice.due_at if invoice.amount_due else None,
    )


def invoice_content(invoice: Invoice) -> DocumentContent:
    """What an invoice says. Once it is finalized, only its mark and what follows its total change."""
    formatter = _Formatter(invoice)
    facts = [
        ("Number", invoice.number),
        ("Issued", invoice.finalized_at and formatter.day(invoice.finalized_at)),
        ("Due", invoice.due_at and formatter.day(invoice.due_at)),
        ("Period", period_text(invoice)),
        ("Purchase order", invoice.purchase_order),
        ("Currency", invoice.currency),
    ]
    names_units = any(line.quantity and line.meter not in TOKEN_CLASSES for line in invoice.lines)
    summaries = [formatter.statement(invoice.statement)] if invoice.statement else []
    if invoice.cache_savings.read_tokens or invoice.cache_savings.written_tokens:
        summaries.append(formatter.savings())
    return DocumentContent(
        title="Statement" if invoice.statement else "Invoice",
        number=invoice.number,
        mark=_MARKS.get(invoice.status),
        made_at=invoice.finalized_at or invoice.created_at,
        facts=[(label, value) for label, value in facts if value],
        parties=_parties(invoice),
        columns=[
            Column("Description", 48),
            Column("Period", 16),
            Column("Quantity" if names_units else "Tokens", 13, is_number=True),
            Column("Rate" if names_units else "Per million", 11, is_number=True),
            Column("Amount", 12, is_number=True),
        ],
        rows=[formatter.row(line, names_units) for line in invoice.lines if line.kind != "tax"],
        totals=formatter.totals(),
        summaries=summaries,
        notes=[*filter(None, [invoice.note]), f"Dates are in the time zone {invoice.timezone}."],
    )


def period_text(invoice: Invoice) -> str:
    return _Formatter(invoice).period(invoice.period_start, invoice.period_end)


def credit_note_content(
    note: CreditNote, invoice: Invoice, reverses: CreditNote | None = None
) -> DocumentContent:
    formatter = _Formatter(invoice)
    invoiced_on = formatter.day(invoice.finalized_at or invoice.created_at)
    total = "Total credited", formatter.money(note.total)
    return DocumentContent(
        title="Credit note reversal" if reverses else "Credit note",
        number=note.number,
        made_at=note.created_at,
        facts=[
            ("Number", note.number),
            ("Issued", formatter.day(note.created_at)),
            *(
                [("Reverses", f"{reverses.number} of {formatter.day(reverses.created_at)}")]
                if reverses
                else []
            ),
            ("For invoice", f"{invoice.number} of {invoiced_on}"),
            *([("Purchase order", invoice.purchase_order)] if invoice.purchase_order else []),
            ("Currency", note.currency),
        ],
        parties=_parties(invoice),
        columns=[Column("Reason", 80), Column("Amount", 20, is_number=True)],
        rows=[[note.reason, formatter.number(note.subtotal)]],
        totals=[*formatter.before_total(note.subtotal, note.tax), total],
    )


def _parties(invoice: Invoice) -> dict[str, list[str]]:
    def lines(party: Party) -> list[str]:
        tax_id = party.tax_id and f"Tax ID: {party.tax_id}"
        return list(filter(None, [party.name, *(party.address or "").split("\n"), party.email, tax_id]))

    parties = {"From": lines(invoice.seller), "Bill to": lines(invoice.buyer)}
    return {heading: found for heading, found in parties.items() if found}


class _Formatter:
    """Formats an invoice's figures, in its currency and time zone."""

    def __init__(self, invoice: Invoice) -> None:
        self._invoice = invoice
        self._zone = ZoneInfo(invoice.timezone)

    def number(self, amount: Amount) -> str:
        return amount_text(amount, self._invoice.currency)

    def money(self, amount: Amount) -> str:
        return money_text(amount, self._invoice.currency)

    def day(self, moment: datetime) -> str:
        local = moment.astimezone(self._zone)
        return f"{local.day} {local:%b %Y}"

    def period(self, start: datetime, end: datetime) -> str:
        """Format the first and last day of a half-open period, saying what both share once."""
        first, last = self.day(start).split(), self.day(max(start, end - timedelta.resolution)).split()
        differing = max((index + 1 for index in range(3) if first[index] != last[index]), default=0)
        return " \N{EN DASH} ".join(filter(None, [" ".join(first[:differing]), " ".join(last)]))

    def row(self, line: InvoiceLine, names_units: bool) -> list[str]:
        quantity = "" if line.quantity is None else f"{line.quantity:,}"
        rate = "" if line.unit_price is None else self.number(line.unit_price)
        if names_units and line.meter:
            quantity, rate = f"{quantity} {METERS[line.meter].unit}", f"{rate} {METERS[line.meter].per_text}"
        period = self.period(line.period_start, line.period_end)
        return [line.description, period, quantity, rate, self.number(line.amount)]

    def before_total(self, subtotal: Amount, tax: Amount) -> Pairs:
        names = [line.description for line in self._invoice.lines if line.kind == "tax"]
        return [("Subtotal", self.money(subtotal)), (names[0], self.money(tax))] if names else []

    def totals(self) -> Pairs:
        invoice = self._invoice
        totals = [*self.before_total(invoice.subtotal, invoice.tax), ("Total", self.money(invoice.total))]
        lowered_by = [(label, self.money(-amount)) for label, amount in self._lowered_by() if amount]
        return [*totals, *lowered_by, ("Amount due", self.money(invoice.amount_remaining))]

    def _lowered_by(self) -> Iterator[tuple[str, Amount]]:
        invoice = self._invoice
        parts = net_settlements(invoice.settlements)
        at_issue = (
            [one.amount for one in parts if not one.at] if invoice.number else [invoice.paid_from_balance]
        )
        paid = Amount.sum(at_issue)
        yield "Paid from balance" if paid > Amount() else "Carried on the balance", paid
        for one in parts:
            if one.at:
                label = _SETTLED_BY.get(one.kind, "Paid from balance").format(number=one.reference)
                yield f"{label}, {self.day(one.at)}", one.amount
        if invoice.status == "void":
            yield "Voided", invoice.total - paid - invoice.amount_remaining

    def statement(self, statement: Statement) -> Summary:
        rows = [
            ("Opening balance", statement.opening_balance),
            *((f"{self.day(one.at)}: {one.description}", one.amount) for one in statement.movements),
            ("Charges on this statement", -self._invoice.total),
            ("Closing balance", statement.closing_balance),
        ]
        return Summary("Prepaid balance", [(label, self.money(amount)) for label, amount in rows])

    def savings(self) -> Summary:
        savings = self._invoice.cache_savings
        rows = [
            (f"{savings.read_tokens:,} tokens read from the cache", self.money(savings.by_reads)),
            (f"{savings.written_tokens:,} tokens written to it", self.money(-savings.write_premiums)),
            ("Net saving, already in the amounts above", self.money(savings.net)),
        ]
        return Summary("What caching saved, against the input price", rows)
