"""What one tenant has agreed to beside its plan: commitments and fixed charges."""

from msgspec.structs import replace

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


async def forget_credit(tx: Transaction, tenant_id: str, term_id: str | None, invoice_id: str) -> bool:
    """Count an invoice's lines for a commitment or charge as billed again, if they were credited."""
    for term in (await contract_of(tx, tenant_id)).terms:
        if term.id == term_id and invoice_id in term.credited_invoice_ids:
            rest = [one for one in term.credited_invoice_ids if one != invoice_id]
            table = commitments if isinstance(term, Commitment) else fixed_charges
            await tx.save(table, replace(term, credited_invoice_ids=rest))
            return True
    return False
