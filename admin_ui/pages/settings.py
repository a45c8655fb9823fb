from msgspec import UNSET

from saltgate.admin_ui.access import OPERATOR_BILLING, OPERATORS
from saltgate.admin_ui.forms.fields import (
    Choice,
    CommaList,
    Count,
    Email,
    Field,
    Paragraph,
    Upload,
    whole_number,
)
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import zone_field
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.brand import Brand, BrandChange, update_brand
from saltgate.billing.accounts.logos import LONGEST_SIDE, MOST_BYTES
from saltgate.billing.accounts.settings import BillingSettingsChange, get_settings
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.operations.settings import update_settings


@view("/settings", OPERATORS)
async def show_settings(visit: Visit) -> Page:
    return visit.show("settings.html", form=await _form(visit))


@form_view("/settings/edit", OPERATOR_BILLING)
async def edit_settings(visit: Visit) -> Page:
    form = await _form(visit)
    return await visit.save(
        form,
        lambda tx: update_settings(tx, form.change(BillingSettingsChange)),
        lambda _: form.saved("the settings"),
    )


@form_view("/settings/brand", OPERATOR_BILLING)
async def edit_brand(visit: Visit) -> Page:
    hint = f"PNG, JPEG or WebP, of up to {MOST_BYTES >> 20} MiB and {LONGEST_SIDE:,} pixels on a side."
    removal = Choice("remove", "The present logo", options={True: "Remove it"}, blank="Keep, or replace it")
    form = Form(
        "Name and logo",
        [
            Field("name", "Name", "Empty is Saltgate."),
            Choice(
                "public_prices",
                "The price list is public",
                options={True: "Always", False: "Never"},
                blank="While sign-up is on",
            ),
            Upload("logo", "Logo", hint, attributes={"accept": "image/png,image/jpeg,image/webp"}),
            *([removal] if visit.brand.logo_version else []),
        ],
        back="/settings",
        intro="Tenants and strangers see them. Invoices name the seller.",
        initial=visit.brand,
    )

    async def save(tx: Transaction) -> Brand:
        logo = form.values["logo"] or (None if form.values.get("remove") else UNSET)
        return await update_brand(tx, form.change(BrandChange, logo=logo, remove=UNSET))

    return await visit.save(form, save, lambda saved: f"Saved the name and logo of {saved.title}.")


async def _form(visit: Visit) -> Form:
    async with visit.read() as tx:
        settings = await get_settings(tx)
    return Form(
        "Billing settings",
        [
            "Seller",
            Field("seller.name", "Name"),
            Email("seller.email", "Email"),
            Paragraph("seller.address", "Address", is_wide=True),
            Field("seller.tax_id", "Tax ID"),
            Field("tax_name", "Name of the tax", "Such as VAT.", required=True),
            "Invoices",
            zone_field("The console shows times in it. Months end in it, from the next one on."),
            Choice(
                "finalize_automatically",
                "When a month closes",
                options={True: "Finalize its invoices", False: "Leave them as drafts"},
                required=True,
            ),
            Field("invoice_prefix", "Invoice prefix", if_empty=""),
            Field("credit_note_prefix", "Credit note prefix", if_empty=""),
            Paragraph("note", "Note on each invoice", "It can say how to pay.", is_wide=True),
            "Collection",
            Count("days_to_pay", "Time to pay", required=True, unit="days"),
            Count("suspend_after_days_overdue", "Suspend when overdue for", "Empty is never.", unit="days"),
            Choice(
                "stripe_collection",
                "Stripe, if it is set up",
                options={
                    "send_invoice": "Sends the invoice",
                    "charge_automatically": "Charges the saved card",
                },
                required=True,
            ),
            CommaList(
                "budget_alert_percents",
                "Budget alerts at",
                "Shares of a monthly budget, such as 50, 80.",
                each=whole_number,
                if_empty=[],
                unit="%",
            ),
        ],
        back="/settings",
        intro="Invoices that are finalized keep what they say.",
        initial=settings,
    )
