"""What the forms for plans, commitments and fixed charges share."""

from collections.abc import Sequence
from typing import Any

from saltgate.admin_ui.forms.fields import Choice, Field, Paragraph
from saltgate.admin_ui.forms.form import Form
from saltgate.billing.accounts.contract_schemas import CommitmentBalance, FixedChargeBalance
from saltgate.billing.accounts.discount_bands import DiscountBand, format_bands, parse_band
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import money_text

_Balance = CommitmentBalance | FixedChargeBalance

REASON = Field("reason", "Reason", "For the audit log.", required=True, is_wide=True)
GIVE_BACK = Choice(
    "credit_note",
    "Give back what was billed",
    "A credit note shows the reason to the tenant.",
    options={False: "On the next invoice", True: "Now, by a credit note for each invoice"},
    required=True,
    is_wide=True,
)


class BandLines(Paragraph):
    def parse(self, typed: str) -> list[DiscountBand]:
        return [parse_band(line) for line in typed.splitlines() if line.strip()]

    def text_of(self, value: Sequence[DiscountBand]) -> str:
        return format_bands(value)


def contract_form(tenant: Tenant, title: str, fields: Sequence[Field], **options: Any) -> Form:
    return Form(f"{title}: {tenant.name}", fields, back=f"/tenants/{tenant.id}/contract", **options)


def on_next_invoice(one: _Balance) -> str:
    if not one.unbilled:
        return "Nothing is left to bill or give back so far."
    amount = money_text(max(one.unbilled, -one.unbilled), one.currency)
    return f"The next invoice {'bills' if one.unbilled > Amount() else 'gives back'} {amount}, before tax."


def given_back(before: _Balance, after: _Balance) -> str:
    """What taking a commitment or a charge back does about what was billed."""
    if not (count := len(after.credited_invoice_ids)):
        return on_next_invoice(after)
    amount = money_text(before.billed - after.billed, after.currency)
    notes = "A credit note gives" if count == 1 else f"{count} credit notes give"
    credited = f"{notes} back {amount}, and any tax on it."
    return f"{credited} {on_next_invoice(after)}" if after.unbilled else credited
