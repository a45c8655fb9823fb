"""Payments with their details, what settled each invoice, and reversals.

Earlier invoices did not record which money paid them. Each gets its own payments and credit notes first, and
then the tenant's oldest other money. Statements that said "paid" without the funds for it are opened.
"""

import re
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa
from alembic import op

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import decimal_places, rounded_down
from saltgate.billing.core.store.columns import AmountColumn, TimeColumn
from saltgate.migrations.ddl import AMOUNT, TIME, index, keys, required

revision = "0027"
down_revision = "0026"

TEXT = sa.Text()
Row = dict[str, Any]

_TYPES: dict[str, Any] = {
    **dict.fromkeys(("amount", "total", "amount_remaining", "amount_due"), AmountColumn),
    **dict.fromkeys(("created_at", "finalized_at", "paid_at", "due_at", "voided_at"), TimeColumn),
    **dict.fromkeys(("statement", "settlements", "settings"), sa.JSON),
}


def upgrade() -> None:
    _change_tables()
    _let_a_due_date_be_set_once()
    [stored] = _rows("billing_settings", "settings", "1 = 1")
    due_at = datetime.now(UTC) + timedelta(days=stored["settings"].get("days_to_pay", 30))
    for tenant in _rows("tenants", "id", "1 = 1"):
        _fill(tenant["id"], due_at)


def _change_tables() -> None:
    op.create_table(
        "payments",
        *required(id=TEXT, tenant_id=TEXT, kind=TEXT, method=TEXT, amount=AMOUNT, currency=TEXT),
        *required(created_at=TIME),
        *(
            sa.Column(name, TEXT)
            for name in ("reference", "invoice_id", "invoice_number", "reverses_id", "reason")
        ),
        sa.Column("reversed_at", TIME),
        *keys("payments", id="ledger_entries", tenant_id="tenants"),
        sa.UniqueConstraint("reverses_id", name="uq_payments_reverses_id"),
    )
    index("payments", "tenant_id", "id")
    index("payments", "created_at")
    op.add_column("invoices", sa.Column("settlements", sa.JSON, nullable=False, server_default="[]"))
    op.add_column("invoices", sa.Column("settled_as", TEXT))
    op.add_column("credit_notes", sa.Column("reverses_id", TEXT))
    op.add_column("promotions", sa.Column("reversed_at", TIME))


def _let_a_due_date_be_set_once() -> None:
    """An invoice that was settled as it was issued has none, and needs one if it is reopened."""
    name = "invoice_refuses_update"
    if op.get_bind().dialect.name == "sqlite":
        query, drop = "SELECT sql FROM sqlite_master WHERE name = :name", f"DROP TRIGGER {name}"
    else:
        query = (
            "SELECT pg_get_triggerdef(oid) FROM pg_trigger "
            "WHERE tgname = :name AND tgrelid = 'invoices'::regclass"
        )
        drop = f"DROP TRIGGER {name} ON invoices"
    trigger = op.get_bind().scalar(sa.text(query), {"name": name})
    op.execute(drop)
    op.execute(trigger.replace(", due_at", ""))
    once = re.sub(
        r"UPDATE OF .*? ON ", "UPDATE OF due_at ON ", trigger.replace(name, "invoice_refuses_due_at")
    )
    op.execute(once.replace(".number IS NOT NULL", ".due_at IS NOT NULL"))


def _fill(tenant_id: str, due_at: datetime) -> None:
    theirs = f"tenant_id = '{tenant_id}'"
    columns = "id number status currency total amount_due amount_remaining statement finalized_at due_at"
    columns += " paid_at voided_at"
    invoices = _rows("invoices", columns, f"{theirs} AND number IS NOT NULL")
    payments = _payments(theirs, {one["number"]: one["id"] for one in invoices})
    if payments:
        op.bulk_insert(_table("payments", *payments[0]), payments)
    for one in invoices:
        if one["status"] == "void":
            _update(one, settlements=_settlements_of_void(one, payments))
    issued = [one for one in invoices if one["status"] != "void"]
    notes = _rows("credit_notes", "id invoice_id number total created_at", theirs)
    sources = payments + [
        one | {"kind": "credit_note", "reference": one["number"], "amount": one["total"]} for one in notes
    ]
    taken = Amount.sum(one["total"] - one["amount_remaining"] for one in issued)
    _open_statements(issued, Amount.sum(one["amount"] for one in sources) - taken, due_at)
    sources += (
        {"kind": "invoice", "id": one["id"], "reference": one["number"], "amount": -one["total"]}
        | {"invoice_id": None, "created_at": one["finalized_at"]}
        for one in issued
    )
    settlements = _settlements(issued, sorted(sources, key=lambda one: one["id"].partition("_")[2]))
    for one in issued:
        kinds = {part["kind"] for part in settlements[one["id"]]} - {"carried"}
        outcome = (
            "written_off" if "write_off" in kinds else "credited" if kinds == {"credit_note"} else "paid"
        )
        _update(
            one, settlements=settlements[one["id"]], settled_as=outcome if one["status"] == "paid" else None
        )


def _payments(theirs: str, invoice_ids: dict[str, str]) -> list[Row]:
    kinds = "kind IN ('payment', 'credit', 'refund', 'dispute', 'write_off')"
    # The audit log tells an operator's payments from Stripe's, and names the invoice of each.
    paid_by_hand = defaultdict(list)
    for event in _rows("audit_events", "target_id created_at", f"{theirs} AND action = 'invoice.pay'"):
        paid_by_hand[event["created_at"]].append(event["target_id"])
    numbers, payments = {invoice_id: number for number, invoice_id in invoice_ids.items()}, []
    columns = "id tenant_id kind credit amount currency reference created_at"
    for entry in _rows("ledger_entries", columns, f"{theirs} AND {kinds}"):
        is_manual, invoice_id = entry["kind"] in ("credit", "write_off"), None
        if entry["kind"] == "payment":
            reference, by_hand = entry["reference"] or "", paid_by_hand[entry["created_at"]]
            named = next((one for one in numbers if reference.startswith(f"{numbers[one]} ")), None)
            invoice_id = named if reference else next(iter(by_hand), None)
            if is_manual := invoice_id in by_hand:
                by_hand.remove(invoice_id)
            if named:
                entry["reference"] = reference.removeprefix(f"{numbers[named]} ")
        if entry.pop("credit") != "tenant":
            entry["amount"] = -entry["amount"]
        details = {"invoice_id": invoice_id, "invoice_number": invoice_id and numbers[invoice_id]}
        payments.append(entry | details | {"method": "manual" if is_manual else "stripe"})
    return payments


def _open_statements(issued: list[Row], funds: Amount, due_at: datetime) -> None:
    """Put what the funds are short of on the statements that overdrew them, newest first."""
    for one in reversed(issued):
        short = min(-rounded_down(funds, decimal_places(one["currency"])), one["total"])
        if one["statement"] and short > Amount():
            _update(one, status="finalized", amount_remaining=short, paid_at=None)
            if not one["due_at"]:
                _update(one, due_at=due_at)
            funds += short


def _settlements(issued: list[Row], sources: list[Row]) -> dict[str, list[Row]]:
    settlements: dict[str, list[Row]] = defaultdict(list)
    left = {one["id"]: one["amount"] for one in sources}
    unexplained: dict[str, Amount] = {}

    def add(invoice: Row, amount: Amount, source: Row | None = None) -> None:
        source = source or {
            "kind": "carried",
            "id": None,
            "reference": None,
            "created_at": invoice["finalized_at"],
        }
        at = source["created_at"].isoformat() if source["created_at"] > invoice["finalized_at"] else None
        named = {"kind": source["kind"], "source_id": source["id"], "reference": source["reference"]}
        settlements[invoice["id"]].append(named | {"amount": str(amount), "at": at})
        unexplained[invoice["id"]] -= amount

    def draw(invoice: Row, candidates: list[Row], most: Amount) -> None:
        for source in candidates:
            if (amount := min(left[source["id"]], most)) > Amount():
                add(invoice, amount, source)
                left[source["id"]] -= amount
                most -= amount

    for one in issued:
        unexplained[one["id"]] = one["total"] - one["amount_remaining"]
        if (carried := one["total"] - one["amount_due"]) < Amount():
            add(one, carried)
        its_own = [source for source in sources if source["invoice_id"] == one["id"]]
        draw(one, its_own, one["amount_due"] - one["amount_remaining"])
    for one in issued:
        draw(one, sources, unexplained[one["id"]])
        if unexplained[one["id"]]:
            add(one, unexplained[one["id"]])
    return settlements


def _settlements_of_void(invoice: Row, payments: list[Row]) -> list[Row]:
    """What had settled it and went back when it was voided, which the ageing of an earlier month needs."""
    left, voided_at = invoice["amount_due"], invoice["voided_at"]
    carried = {"kind": "carried", "source_id": None, "reference": None}
    parts = [(carried, invoice["total"] - left, None)]
    for one in payments:
        if one["invoice_id"] == invoice["id"] and one["created_at"] <= voided_at:
            source = {"kind": one["kind"], "source_id": one["id"], "reference": one["reference"]}
            parts.append((source, min(one["amount"], left), one["created_at"]))
            left -= parts[-1][1]
    if invoice["paid_at"]:
        parts.append((carried, left, invoice["paid_at"]))
    parts += [(source, -amount, voided_at) for source, amount, _ in parts]
    return [
        source | {"amount": str(amount), "at": at and at.isoformat()}
        for source, amount, at in parts
        if amount
    ]


def _table(name: str, *columns: str) -> sa.TableClause:
    return sa.table(name, *(sa.column(one, _TYPES.get(one)) for one in columns))


def _rows(table: str, columns: str, where: str) -> list[Row]:
    query = sa.select(_table(table, *columns.split())).where(sa.text(where)).order_by(sa.text("id"))
    return [dict(row) for row in op.get_bind().execute(query).mappings()]


def _update(invoice: Row, **values: object) -> None:
    invoices = _table("invoices", "id", *values)
    op.execute(invoices.update().where(invoices.c.id == invoice["id"]).values(values))
    invoice |= values
