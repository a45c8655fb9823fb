"""Forms that move a tenant's money. Each says what it will do, to whom and for how much, then what it did."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

from saltgate.admin_ui.formats import exact_text
from saltgate.admin_ui.forms.fields import Field
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.visit import Page, Visit
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.funds import Funds
from saltgate.billing.invoices.periods import lock_invoicing
from saltgate.billing.invoices.repository import billed_so_far
from saltgate.billing.ledger.references import REPEATED

T = TypeVar("T")

_MOST_NAMED = 5  # a notice travels in a cookie


class Deed(NamedTuple):
    """A verb as in "This records" and as in "Recorded", and its object."""

    will: str
    did: str
    what: str


@dataclass(frozen=True)
class _Position:
    """What remains of each invoice, by its number, and the unspent money. Usage changes neither."""

    remaining: dict[str, Amount]
    funds: Amount

    @classmethod
    async def read(cls, tx: Transaction, tenant_id: str) -> Self:
        billed = await billed_so_far(tx, tenant_id)
        remaining = {one.number: one.amount_remaining for one in reversed(billed) if one.number}
        return cls(remaining, (await Funds.read(tx, tenant_id, billed)).amount)

    def changes_since(self, before: "_Position", currency: str) -> str:
        def change(old: Amount, new: Amount) -> str:
            return f"from {exact_text(old, currency)} to {exact_text(new, currency)}"

        changes = [
            f"Unpaid on {number}: {change(before.remaining[number], left)}."
            for number, left in self.remaining.items()
            if left != before.remaining[number]
        ]
        if len(changes) > _MOST_NAMED:
            in_all = change(Amount.sum(before.remaining.values()), Amount.sum(self.remaining.values()))
            changes = [f"Unpaid, with {len(changes)} invoices changed: {in_all}."]
        if self.funds != before.funds:
            changes.append(f"Money not yet applied to an invoice: {change(before.funds, self.funds)}.")
        return " ".join(changes)


def reversal_form(tenant: Tenant, what: str, back: str, intro: str) -> Form:
    reason = Field("reason", "Reason", "The tenant can see it.", required=True, is_wide=True)
    title = f"Reverse {what}: {tenant.name}"
    return Form(title, [reason], submit="Reverse", back=back, intro=intro, is_dangerous=True)


async def save_money(
    visit: Visit,
    form: Form,
    tenant: Tenant,
    work: Callable[[Transaction], Awaitable[T]],
    deed: Callable[[T], Deed],
) -> Page:
    """Like `Visit.save`, always with a confirmation. A reference that was used is an error at its field."""

    async def work_and_describe(tx: Transaction) -> tuple[str, str]:
        await lock_invoicing(tx, tenant.id)
        before, result = await _Position.read(tx, tenant.id), await work(tx)
        for warning in tx.warnings:
            if warning.kind == REPEATED:
                raise ConflictError(warning.message, param="reference")
        will, did, what = deed(result)
        changes = (await _Position.read(tx, tenant.id)).changes_since(before, tenant.currency)
        rest = f"{what} for {tenant.name}. {changes}".rstrip()
        return f"This {will} {rest}", f"{did} {rest}"

    return await visit.save(form, work_and_describe, lambda said: said[1], confirm=lambda said: said[0])
