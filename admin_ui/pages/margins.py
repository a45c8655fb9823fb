"""Margins and break-even volumes. Only operators see them."""

from dataclasses import replace

from saltgate.admin_ui.access import OPERATORS
from saltgate.admin_ui.forms.fields import Choice, Count, Day, Field
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import CURRENCY, tenant_choice
from saltgate.admin_ui.pages.costs import RATES, members_of_models, require_both_rates
from saltgate.admin_ui.periods import RANGES, USUAL_RANGE, query_for
from saltgate.admin_ui.visit import Page, Visit, view
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.costs.break_even import WhatIf, break_even_report
from saltgate.billing.costs.exchange import Exchange
from saltgate.billing.costs.margins import margin_report
from saltgate.billing.costs.query import MarginQuery, groups_named

_GROUPS = {"model": "Model", "member": "Member", "tenant": "Tenant"}
_MOST_ROWS = 200

_EXCHANGE = Field("exchange", "Exchange rates", attributes={"placeholder": "Such as EUR:USD:1.08"})
_RANGE = Choice("range", "Range", options=RANGES), Day("from", "From"), Day("through", "Through")


@view("/margins", OPERATORS)
async def show_margins(visit: Visit) -> Page:
    async with visit.read() as tx:
        names = await NamesById.read(tx, None)
        group_by = Choice("group_by", "Group by", options=_GROUPS)
        models = {model: model for model, _ in await members_of_models(tx)}
        model = Choice("model", "Model", options=models, blank="All models")
        form = Form("Margins", [tenant_choice(names.tenants), model, *_RANGE, group_by, _EXCHANGE])
        if (query := await _query(visit, tx, form)) is None:
            return visit.show("margins.html", 400, form=form, report=None)
        grouping = form.values["group_by"]
        only = {name: form.values[name] for name in ("tenant_id", "model")}
        query = replace(query, **only, group_by=groups_named([grouping]))
        report = await margin_report(tx, query)
    return visit.show(
        "margins.html", form=form, report=report, names=names, grouping=_GROUPS[grouping], most=_MOST_ROWS
    )


@view("/margins/break-even", OPERATORS)
async def show_break_even(visit: Visit) -> Page:
    async with visit.read() as tx:
        models = {model: model for model, _ in await members_of_models(tx)}
        model = Choice("model", "Model", options=models, blank="All with an hourly cost")
        mix = (
            Count(f"mix.{name}", f"{label} tokens")
            for name, label in (("input", "Input"), ("cache_read", "Cache read"), ("output", "Output"))
        )
        what_if: list[Field | str] = [*RATES, "A usual request, in place of the model's real mix", *mix]
        form = Form("Break-even", [model, CURRENCY, *_RANGE, _EXCHANGE, *what_if])
        report = None
        if query := await _query(visit, tx, form):
            try:
                report = await break_even_report(
                    tx, replace(query, model=form.values["model"]), _what_if(form)
                )
            except InvalidInputError as error:
                form.add_error(error)
    return visit.show("break_even.html", 200 if report else 400, form=form, report=report)


async def _query(visit: Visit, tx: Transaction, form: Form) -> MarginQuery | None:
    """The range and the exchange rates that the URL asks for, or `None` if the form has a mistake to show."""
    given = {name: value for name, value in visit.query.items() if value.strip()}
    usual_range = "custom" if given.keys() & {"from", "through"} else USUAL_RANGE
    if not form.read({"range": usual_range, "group_by": "model", "currency": "USD"} | given):
        return None
    try:
        start, end = query_for(form.values, tx.now, visit.zone, await get_calendar(tx)).span
        return MarginQuery(start=start, end=end, exchange=Exchange.parse([form.values["exchange"] or ""]))
    except InvalidInputError as error:
        form.add_error(error)
        return None


def _what_if(form: Form) -> WhatIf | None:
    for name in (one.name for one in (*_RANGE, _EXCHANGE)):
        del form.values[name]
    if all(value is None for name, value in form.values.items() if name not in ("model", "currency")):
        return None
    if form.values["model"] is None:
        raise InvalidInputError("Choose the model that the what-if is for.", param="model")
    require_both_rates(form)
    return form.new(WhatIf)
