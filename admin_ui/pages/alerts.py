"""A tenant's own alert rules."""

import re
from typing import Any

from saltgate.admin_ui.access import EVERYONE, PAYERS
from saltgate.admin_ui.forms.fields import Choice, CommaList, Field, Money, whole_number
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.alert_rules import service
from saltgate.billing.alert_rules.schemas import NewRule, RuleChange, RuleWithSecret
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.installation import sends_mail
from saltgate.billing.outbox.rules import AlertRule

_YES_OR_NO = {False: "No", True: "Yes"}


class _Amounts(CommaList):
    def parse(self, typed: str) -> list[Any]:
        if re.search(r"\d,\d", typed):  # 1,500 may be one amount or two
            raise ValueError("Expected a space after each comma, and no comma within an amount")
        return super().parse(typed)


@view("/tenants/{tenant_id}/alerts", EVERYONE)
async def list_rules(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        return visit.show(
            "alerts.html",
            tenant=await get_tenant(tx, tenant_id),
            rules=await service.list_rules(tx, tenant_id),
            page=await service.list_deliveries(tx, tenant_id, visit.page_request),
            sends_mail=await sends_mail(tx),
            destination_of=_destination_of,
        )


@form_view("/tenants/{tenant_id}/alerts/new-mail", PAYERS)
async def new_mail_rule(visit: Visit, tenant_id: str) -> Page:
    return await _create(visit, tenant_id, "New alert by mail", is_webhook=False)


@form_view("/tenants/{tenant_id}/alerts/new-webhook", PAYERS)
async def new_webhook_rule(visit: Visit, tenant_id: str) -> Page:
    return await _create(visit, tenant_id, "New alert by webhook", is_webhook=True)


@form_view("/alerts/{rule_id}/edit", PAYERS)
async def edit_rule(visit: Visit, rule_id: str) -> Page:
    rule, tenant = await _rule(visit, rule_id)
    fields, intro = _fields(tenant, is_webhook=bool(rule.url)), f"This is an alert of {tenant.name}."
    form = _form(tenant, f"Edit the alert {rule.name}", fields, intro=intro, initial=rule)
    setup = visit.gateway.billing_jobs.webhook_setup
    return await visit.save(
        form,
        lambda tx: service.update_rule(tx, setup, tenant.id, rule.id, form.change(RuleChange)),
        lambda saved: form.saved(f"the alert {saved.name}"),
    )


@form_view("/alerts/{rule_id}/test", PAYERS)
async def send_test(visit: Visit, rule_id: str) -> Page:
    rule, tenant = await _rule(visit, rule_id)
    intro = f"This sends one test for {tenant.name} to {_destination_of(rule)}."
    form = _form(tenant, f"Test the alert {rule.name}", submit="Send a test", intro=intro)
    done = f"A test is on its way to {_destination_of(rule)}. Load this page again to see the outcome."
    return await visit.save(form, lambda tx: service.send_test(tx, tenant.id, rule.id), done)


@form_view("/alerts/{rule_id}/rotate", PAYERS)
async def rotate_secret(visit: Visit, rule_id: str) -> Page:
    rule, tenant = await _rule(visit, rule_id)
    intro = f"From now on, what {tenant.name} gets at {_destination_of(rule)} is signed with the new secret."
    form = _form(tenant, f"New secret for the alert {rule.name}", submit="Make a new secret", intro=intro)
    return await visit.save(
        form,
        lambda tx: service.rotate_secret(tx, visit.gateway.billing_jobs.webhook_setup, tenant.id, rule.id),
        lambda rotated: _show_secret(visit, form, rotated),
    )


@form_view("/alerts/{rule_id}/delete", PAYERS)
async def delete_rule(visit: Visit, rule_id: str) -> Page:
    rule, tenant = await _rule(visit, rule_id)
    intro = f"It sends nothing more about {tenant.name} to {_destination_of(rule)}, and its history goes."
    form = _form(
        tenant, f"Delete the alert {rule.name}", submit="Delete alert", intro=intro, is_dangerous=True
    )
    done = f"The alert {rule.name} is deleted."
    return await visit.save(form, lambda tx: service.delete_rule(tx, tenant.id, rule.id), done)


async def _create(visit: Visit, tenant_id: str, title: str, *, is_webhook: bool) -> Page:
    tenant, setup = await visit.tenant(tenant_id), visit.gateway.billing_jobs.webhook_setup
    intro = f"Choose what to hear of about {tenant.name}. A threshold that is already passed alerts at once."
    form = _form(tenant, title, _fields(tenant, is_webhook=is_webhook), submit="Create alert", intro=intro)

    def done(rule: RuleWithSecret) -> Page | str:
        if rule.secret:
            return _show_secret(visit, form, rule)
        return f"The alert {rule.name} goes to {_destination_of(rule)}."

    return await visit.save(
        form, lambda tx: service.create_rule(tx, setup, tenant.id, form.new(NewRule)), done
    )


async def _rule(visit: Visit, rule_id: str) -> tuple[AlertRule, Tenant]:
    async with visit.read() as tx:
        rule = await service.get_rule(tx, visit.own_tenant_id, rule_id)
        return rule, await get_tenant(tx, rule.tenant_id)


def _destination_of(rule: AlertRule) -> str:
    return service.origin_of(rule.url) if rule.url else ", ".join(rule.emails)


def _fields(tenant: Tenant, *, is_webhook: bool) -> list[Field | str]:
    url = Field("url", "URL", "It must be reachable from the internet.", required=True, is_wide=True)
    emails = CommaList("emails", "Users", "Their addresses, with commas.", required=True, is_wide=True)
    return [
        Field("name", "Name", "To tell it from other alerts.", required=True),
        url if is_webhook else emails,
        "Thresholds",
        Money("low_balance", "Left to spend", "Alerts at this or less.", unit=tenant.currency),
        _Amounts(
            "monthly_spending",
            "Spent in a month",
            "One amount or several, such as 500, 1000.",
            each=Amount.parse,
            if_empty=[],
            unit=tenant.currency,
        ),
        CommaList(
            "budget_percents",
            "Spent of a budget",
            "Of the tenant's or any key's, such as 80, 100.",
            each=whole_number,
            if_empty=[],
            unit="%",
        ),
        "Events",
        Choice(
            "on_invoices",
            "Invoices",
            "Issued, overdue, or causing a suspension.",
            options=_YES_OR_NO,
            if_empty=False,
        ),
        Choice(
            "on_payment_problems",
            "Payment problems",
            "A failed payment, a refund or dispute, or automatic top-up stopping.",
            options=_YES_OR_NO,
            if_empty=False,
        ),
    ]


def _form(tenant: Tenant, *arguments: Any, **options: Any) -> Form:
    return Form(*arguments, back=f"/tenants/{tenant.id}/alerts", **options)


def _show_secret(visit: Visit, form: Form, rule: RuleWithSecret) -> Page:
    return visit.show(
        "secret.html",
        form=form,
        title=f"Secret of the alert {rule.name}",
        about=f"It signs what is posted to {_destination_of(rule)}, as Standard Webhooks specifies.",
        secret=rule.secret,
        advice="Copy it now. It is not shown again.",
    )
