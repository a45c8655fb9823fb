from litestar import Router, get, patch, post
from litestar.params import FromPath, JSONBody
from msgspec import UNSET

from saltgate.billing.accounts.contract_schemas import (
    Cancellation,
    CommitmentBalance,
    CommitmentChange,
    FixedChargeBalance,
    FixedChargeEnd,
    NewCommitment,
    NewFixedCharge,
)
from saltgate.billing.invoices.contracts import commitments, fixed_charges
from saltgate.billing.invoices.contracts.balances import ContractBalance, contract_balance
from saltgate.gateway.admin.scope import Db, OneTenant, Warnings
from saltgate.gateway.http.dependencies import InjectedServices


class SavedCommitment(CommitmentBalance, frozen=True):
    warnings: Warnings = UNSET


class SavedFixedCharge(FixedChargeBalance, frozen=True):
    warnings: Warnings = UNSET


@get("/contract")
async def get_contract(services: InjectedServices, tenant_scope: OneTenant) -> ContractBalance:
    """The month's discount, the commitments and the fixed charges, with what is used and billed of each."""
    async with services.database.snapshot() as tx:
        return await contract_balance(tx, tenant_scope)


@post("/tenants/{tenant_id:str}/commitments")
async def create_commitment(
    db: Db, tenant_id: FromPath[str], data: JSONBody[NewCommitment]
) -> SavedCommitment:
    return await db.change_with_warnings(SavedCommitment, commitments.create_commitment, tenant_id, data)


@get("/commitments/{commitment_id:str}")
async def get_commitment(services: InjectedServices, commitment_id: FromPath[str]) -> CommitmentBalance:
    async with services.database.snapshot() as tx:
        return await commitments.get_commitment(tx, commitment_id)


@patch("/commitments/{commitment_id:str}")
async def update_commitment(
    db: Db, commitment_id: FromPath[str], data: JSONBody[CommitmentChange]
) -> SavedCommitment:
    return await db.change_with_warnings(SavedCommitment, commitments.update_commitment, commitment_id, data)


@post("/commitments/{commitment_id:str}/cancel", status_code=200)
async def cancel_commitment(
    db: Db, commitment_id: FromPath[str], data: JSONBody[Cancellation]
) -> SavedCommitment:
    """Take a commitment back whole, with any true-up that was billed."""
    return await db.change_with_warnings(SavedCommitment, commitments.cancel_commitment, commitment_id, data)


@post("/tenants/{tenant_id:str}/fixed-charges")
async def create_fixed_charge(
    db: Db, tenant_id: FromPath[str], data: JSONBody[NewFixedCharge]
) -> SavedFixedCharge:
    return await db.change_with_warnings(SavedFixedCharge, fixed_charges.create_fixed_charge, tenant_id, data)


@get("/fixed-charges/{charge_id:str}")
async def get_fixed_charge(services: InjectedServices, charge_id: FromPath[str]) -> FixedChargeBalance:
    async with services.database.snapshot() as tx:
        return await fixed_charges.get_fixed_charge(tx, charge_id)


@post("/fixed-charges/{charge_id:str}/end", status_code=200)
async def end_fixed_charge(
    db: Db, charge_id: FromPath[str], data: JSONBody[FixedChargeEnd | None] = None
) -> SavedFixedCharge:
    """Set, move or remove a recurring charge's end. The next invoice gives back what was billed past it."""
    end = data or FixedChargeEnd()
    return await db.change_with_warnings(SavedFixedCharge, fixed_charges.end_fixed_charge, charge_id, end)


@post("/fixed-charges/{charge_id:str}/withdraw", status_code=200)
async def withdraw_fixed_charge(
    db: Db, charge_id: FromPath[str], data: JSONBody[Cancellation]
) -> SavedFixedCharge:
    """Take a charge back whole, with all that was billed of it."""
    return await db.change_with_warnings(
        SavedFixedCharge, fixed_charges.withdraw_fixed_charge, charge_id, data
    )


router = Router(
    "/",
    route_handlers=[
        *(create_commitment, get_commitment, update_commitment, cancel_commitment),
        *(create_fixed_charge, get_fixed_charge, end_fixed_charge, withdraw_fixed_charge),
    ],
    tags=["Contracts"],
)
