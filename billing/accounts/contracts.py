"""What one tenant has agreed to beside its plan: commitments and fixed charges."""

from saltgate.billing.accounts.contract_schemas import Commitment, Contract, FixedCharge
from saltgate.billing.accounts.tables import tenant_table_of
from saltgate.billing.core.store.transaction import Transaction

commitments = tenant_table_of("commitments", Commitment, noun="commitment")
fixed_charges = tenant_table_of("fixed_charges", FixedCharge, noun="fixed charge")


async def contract_of(tx: Transaction, tenant_id: str) -> Contract:
    return Contract(
        (await tx.all(commitments, Commitment, commitments.c.tenant_id == tenant_id))[::-1],
        (await tx.all(fixed_charges, FixedCharge, fixed_charges.c.tenant_id == tenant_id))[::-1],
    )
