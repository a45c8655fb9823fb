import click

from saltgate.billing.accounts.contract_schemas import (
    Cancellation,
    CommitmentBalance,
    CommitmentChange,
    FixedChargeBalance,
    FixedChargeEnd,
    NewCommitment,
    NewFixedCharge,
)
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.contracts import commitments, fixed_charges
from saltgate.billing.invoices.contracts.balances import ContractBalance, contract_balance
from saltgate.gateway.cli.jobs import database_job, database_report
from saltgate.gateway.cli.options import api_time, from_options
from saltgate.gateway.cli.settings import together

_TIME = "Or a date, in the billing time zone."

_reason = click.option("--reason", required=True, help="For the audit log.")
_cancellation_options = together(
    _reason,
    click.option(
        "--credit-note",
        is_flag=True,
        help="Give back what was billed by credit notes, which show the reason, and not on the next invoice.",
    ),
)


@click.group()
def contracts() -> None:
    """Manage tenants' commitments and fixed charges. TENANT is an id or a name."""


@contracts.command("show")
@click.argument("tenant")
@database_report
async def show_contract(tx: Transaction, tenant_id: str) -> ContractBalance:
    """Show the month's discount, the commitments and the fixed charges, with their ids and progress."""
    return await contract_balance(tx, tenant_id)


@contracts.command("commit")
@click.argument("tenant")
@click.argument("amount")
@click.option("--months", required=True, metavar="N", help="The length of the term.")
@click.option("--first-month", metavar="YYYY-MM", help="[default: this month]")
@database_job
async def create_commitment(tx: Transaction, tenant_id: str, **options: str | None) -> CommitmentBalance:
    """Enter a commitment to use AMOUNT within a term. A shortfall is billed at its end."""
    return await commitments.create_commitment(tx, tenant_id, from_options(NewCommitment, options))


@contracts.command("correct")
@click.argument("commitment_id")
@click.option("--amount", metavar="AMOUNT", help="For the whole term.")
@click.option("--months", metavar="N", help="The length of the term.")
@click.option("--first-month", metavar="YYYY-MM", help="The start of the term.")
@_reason
@database_job
async def update_commitment(tx: Transaction, commitment_id: str, **options: str | None) -> CommitmentBalance:
    """Correct a commitment. If it was trued up, the next invoice has the difference."""
    return await commitments.update_commitment(tx, commitment_id, from_options(CommitmentChange, options))


@contracts.command("cancel")
@click.argument("commitment_id")
@_cancellation_options
@database_job
async def cancel_commitment(
    tx: Transaction, commitment_id: str, reason: str, credit_note: bool
) -> CommitmentBalance:
    """Take a commitment back whole, with any true-up that was billed."""
    how = from_options(Cancellation, {"reason": reason}, credit_note=credit_note)
    return await commitments.cancel_commitment(tx, commitment_id, how)


@contracts.command("charge")
@click.argument("tenant")
@click.argument("description")
@click.argument("unit_amount")
@click.option("--quantity", metavar="N", help="[default: 1]")
@click.option(
    "--recurring", "kind", flag_value="recurring", default=None, help="Each month, prorated, and not once."
)
@click.option("--starts-at", metavar="TIME", help=f"{_TIME}  [default: now]")
@click.option("--ends-at", metavar="TIME", help="Of a recurring charge, and not included.  [default: never]")
@click.option("--reference", help="Each counts once for a tenant, so that a retry adds nothing.")
@database_job
async def create_fixed_charge(tx: Transaction, tenant_id: str, **options: str | None) -> FixedChargeBalance:
    """Add a one-off or recurring line to a tenant's invoices."""
    times = {name: await api_time(tx, name, options[name]) for name in ("starts_at", "ends_at")}
    return await fixed_charges.create_fixed_charge(
        tx, tenant_id, from_options(NewFixedCharge, options | times)
    )


@contracts.command("end")
@click.argument("charge_id")
@click.option("--at", metavar="TIME|none", help=f"{_TIME} It may be in the past.  [default: now]")
@click.option("--reason", help="For the audit log.")
@database_job
async def end_fixed_charge(
    tx: Transaction, charge_id: str, at: str | None, reason: str | None
) -> FixedChargeBalance:
    """Set, move or remove a recurring charge's end."""
    end = from_options(FixedChargeEnd, {"ends_at": await api_time(tx, "ends_at", at), "reason": reason})
    return await fixed_charges.end_fixed_charge(tx, charge_id, end)


@contracts.command("withdraw")
@click.argument("charge_id")
@_cancellation_options
@database_job
async def withdraw_fixed_charge(
    tx: Transaction, charge_id: str, reason: str, credit_note: bool
) -> FixedChargeBalance:
    """Take a charge back whole, with all that was billed of it."""
    how = from_options(Cancellation, {"reason": reason}, credit_note=credit_note)
    return await fixed_charges.withdraw_fixed_charge(tx, charge_id, how)
