"""Automatic top-up and its card. Only a tenant can agree to charges; an operator can stop them."""

from saltgate.admin_ui.access import OPERATOR_BILLING, PAYERS, Audience
from saltgate.admin_ui.formats import exact_text
from saltgate.admin_ui.forms.fields import Field, Money
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.visit import Page, Visit, form_view
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.payments.automatic import service
from saltgate.billing.payments.automatic.schemas import AutoTopUp, NewCard, Terms

_OWN_PAYERS = Audience(tenants=PAYERS.tenants)
_UNDER_WAY = "A charge that has already gone to the bank is still completed."


@form_view("/tenants/{tenant_id}/auto-top-up", _OWN_PAYERS)
async def turn_on(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        now = await service.get_auto_top_up(tx, tenant_id)
    fields = [
        Money(name, label, hint, required=True, unit=now.currency)
        for name, label, hint in (
            ("threshold", "Threshold", "The card is charged when less than this is left to spend."),
            ("amount", "Amount", "What each top-up charges."),
            ("monthly_cap", "Monthly cap", "The most that is charged automatically in a billing month."),
        )
    ]
    submit = {"off": "Turn on", "stopped": "Resume"}.get(now.status, "Save")
    form = Form("Automatic top-up", fields, submit=submit, back=_balance(tenant_id), initial=now.terms)

    async def work(tx: Transaction) -> AutoTopUp:
        return await visit.gateway.billing_jobs.payments.turn_on_auto_top_up(tx, tenant_id, form.new(Terms))

    return await visit.save(
        form,
        work,
        lambda after: f"Automatic top-up is {after.status}. {_in_words(after)}",
        confirm=lambda after: (
            f"{_in_words(after)} If less is left already, the first charge is made at once."
        ),
    )


@form_view("/tenants/{tenant_id}/auto-top-up/off", _OWN_PAYERS)
async def turn_off(visit: Visit, tenant_id: str) -> Page:
    intro = f"The card stays saved, and is no longer charged. {_UNDER_WAY}"
    form = Form("Turn off automatic top-up", submit="Turn off", back=_balance(tenant_id), intro=intro)
    return await visit.save(form, lambda tx: service.turn_off(tx, tenant_id), "Automatic top-up is off.")


@form_view("/tenants/{tenant_id}/auto-top-up/stop", OPERATOR_BILLING)
async def stop(visit: Visit, tenant_id: str) -> Page:
    name = (await visit.tenant(tenant_id)).name
    form = Form(
        f"Stop automatic top-up: {name}",
        [Field("reason", "Reason", "The tenant is told it.", is_wide=True)],
        submit="Stop",
        back=_balance(tenant_id),
        intro=f"The card of {name} is no longer charged, and only {name} can resume that. {_UNDER_WAY}",
        is_dangerous=True,
    )
    return await visit.save(
        form,
        lambda tx: service.stop_by_operator(tx, tenant_id, form.new(service.Stop)),
        lambda after: f"The automatic top-up of {name} is {after.status}.",
    )


@form_view("/tenants/{tenant_id}/card", _OWN_PAYERS)
async def save_card(visit: Visit, tenant_id: str) -> Page:
    intro = (
        "You enter the card at Stripe, and it replaces any other. Only its brand, last digits and expiry are "
        "kept here. It is charged only while you have automatic top-up turned on."
    )
    form = Form("Save a card", submit="Continue", back=_balance(tenant_id), intro=intro)

    async def act() -> Page:
        back = visit.browser.origin + visit.url(form.back)
        new = form.new(NewCard, success_url=f"{back}?card=1", cancel_url=back)
        page = await visit.gateway.billing_jobs.payments.start_saving_card(tenant_id, new, visit.user.actor)
        return visit.show("top_up.html", form=form, top_up=page)

    return await visit.submit(form, act)


@form_view("/tenants/{tenant_id}/card/remove", _OWN_PAYERS)
async def remove_card(visit: Visit, tenant_id: str) -> Page:
    intro = f"The card is removed here and at Stripe, which stops automatic top-up. {_UNDER_WAY}"
    form = Form("Remove the card", submit="Remove", back=_balance(tenant_id), intro=intro, is_dangerous=True)
    return await visit.save(form, lambda tx: service.remove_card(tx, tenant_id), "Removed the card.")


def _balance(tenant_id: str) -> str:
    return f"/tenants/{tenant_id}/balance"


def _in_words(automatic: AutoTopUp) -> str:
    terms = automatic.terms
    assert terms
    amount, threshold, cap = (
        exact_text(one, automatic.currency) for one in (terms.amount, terms.threshold, terms.monthly_cap)
    )
    return (
        f"Your {automatic.card} is charged {amount} whenever less than {threshold} is left to spend, "
        f"up to {cap} a month."
    )
