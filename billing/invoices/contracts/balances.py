"""How far a tenant has come with its contract, counting the usage that is on no invoice yet."""

import asyncio
from dataclasses import dataclass
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import select

from saltgate.billing.accounts.contract_schemas import (
    BilledPart,
    Commitment,
    CommitmentBalance,
    CommitmentStatus,
    FixedCharge,
    FixedChargeBalance,
)
from saltgate.billing.accounts.discount_bands import DiscountBand, DiscountMode
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.accruals import total_for, totals_of
from saltgate.billing.invoices.charges import ChargeInputs, charges_for
from saltgate.billing.invoices.contract_lines import drawn_down
from saltgate.billing.invoices.discounts import bands_of
from saltgate.billing.invoices.inputs import read_inputs
from saltgate.billing.invoices.repository import billed_so_far
from saltgate.billing.invoices.schemas import ISSUED, Accrual
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.invoices.terms import terms_of
from saltgate.billing.metering.uninvoiced import Uninvoiced


class DiscountBalance(Struct, frozen=True):
    """A plan's discount in this month so far. `bands` start at 0, and are prorated for the time on the plan.

    `usage` is what the discount applies to: that beyond promotional and included credit.
    """

    plan_name: str
    month: str
    mode: DiscountMode
    bands: list[DiscountBand]
    usage: Amount
    discount: Amount


class ContractBalance(Struct, frozen=True):
    """A tenant's terms and its progress, before tax. The lists are newest first."""

    tenant_id: str
    currency: str
    discount: DiscountBalance | None
    commitments: list[CommitmentBalance]
    fixed_charges: list[FixedChargeBalance]


@dataclass(frozen=True)
class Balances:
    """The `accruals` that a tenant would have if it were invoiced now, and its invoices' `numbers` by id."""

    inputs: ChargeInputs
    accruals: list[Accrual]
    numbers: dict[str, str]

    @classmethod
    async def read(cls, tx: Transaction, tenant_id: str) -> Self:
        inputs = await read_inputs(tx, Uninvoiced(tenant_id), await billed_so_far(tx, tenant_id))
        new = (await asyncio.to_thread(charges_for, inputs)).accruals
        issued = invoices.c.tenant_id == tenant_id, invoices.c.status.in_(ISSUED)
        numbers = await tx.connection.execute(select(invoices.c.id, invoices.c.number).where(*issued))
        return cls(inputs, inputs.earlier_accruals() + new, dict(numbers.all()))

    def of_commitment(self, one: Commitment) -> CommitmentBalance:
        calendar, now, months = self.inputs.calendar, self.inputs.until, list(drawn_down(one, self.accruals))
        start, end = calendar.month_named(one.first_month).start, calendar.month_named(one.last_month).end
        status: CommitmentStatus = "scheduled" if now < start else "running" if now < end else "ended"
        used = Amount.sum(month.used for month in months)
        return CommitmentBalance(
            **asdict(one),
            status="cancelled" if one.cancelled_at else status,
            starts_at=start,
            ends_at=end,
            used=used,
            remaining=Amount() if one.cancelled_at else max(one.amount - used, Amount()),
            used_by_month=months,
            **self._billing_of(one),
        )

    def of_fixed_charge(self, one: FixedCharge) -> FixedChargeBalance:
        return FixedChargeBalance(**asdict(one), **self._billing_of(one))

    def of_discount(self) -> DiscountBalance | None:
        now = self.inputs.until
        terms = terms_of(self.inputs.subscriptions, self.inputs.calendar, now)
        term = next((one for one in terms if one.start <= now < one.end), None)
        if not term or not ((plan := term.plan).discount_bands or plan.discount_percent):
            return None
        totals, bands = totals_of(term.own(self.accruals)), bands_of(plan, term.share(term.end))
        usage = max(totals["usage"] + totals["promotion"] + totals["included_credit"], Amount())
        return DiscountBalance(
            plan.name, term.month.name, plan.discount_mode, bands, usage, -totals["discount"]
        )

    def _billing_of(self, source: Commitment | FixedCharge) -> dict[str, Any]:
        parts = [
            BilledPart(one.id, self.numbers[one.id], amount)
            for one in reversed(self.inputs.billed)
            if one.id in self.numbers and one.id not in source.credited_invoice_ids
            if (amount := total_for(source.id, one.accruals))
        ]
        billed = Amount.sum(one.amount for one in parts)
        return {"billed": billed, "unbilled": total_for(source.id, self.accruals) - billed, "invoices": parts}


async def contract_balance(tx: Transaction, tenant_id: str) -> ContractBalance:
    balances = await Balances.read(tx, tenant_id)
    tenant, contract = balances.inputs.tenant, balances.inputs.contract
    return ContractBalance(
        tenant.id,
        tenant.currency,
        balances.of_discount(),
        [balances.of_commitment(one) for one in reversed(contract.commitments)],
        [balances.of_fixed_charge(one) for one in reversed(contract.fixed_charges)],
    )
