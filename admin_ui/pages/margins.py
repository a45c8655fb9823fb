"""Margins, members' costs and break-even volumes. Only operators see any of them."""

from collections.abc import Sequence
from dataclasses import replace

from saltgate.admin_ui.access import OPERATOR_BILLING, OPERATORS
from saltgate.admin_ui.forms.fields import Choice, Count, Day, Field, Moment, Money
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import CURRENCY, tenant_choice
from saltgate.admin_ui.periods import RANGES, USUAL_RANGE, query_for
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.costs import service
from saltgate.billing.costs.break_even import WhatIf, break_even_report
from saltgate.billing.costs.exchange import Exchange
from saltgate.billing.costs.margins import margin_report
from saltgate.billing.costs.query import MarginQuery, groups_named
from saltgate.billing.costs.repository import all_costs, get_cost, list_costs
from saltgate.billing.costs.schemas import Cost, CostEnd, NewCost
from saltgate.billing.costs.warnings import standing_warnings
from saltgate.billing.models.repository import definitions

_COSTS = "/margins/costs"
_GROUPS = {"model": "Model", "member": "Member", "tenant": "Tenant"}
_MOST_ROWS = 200

_EXCHANGE = Field("exchange", "Exchange rates", attributes={"placeholder": "Such as EUR:USD:1.08"})
_RANGE = Choice("range", "Range", options=RANGES), Day("from", "From"), Day("through", "Through")
_RATES: Sequence[Field | str] = (
    "By the hour",
    Money("per_hour", "For an hour", "It runs with or without traffic."),
    "By the token, for a million",
    Money("per_million.input", "Input"),
    Money("per_million.output", "Output"),
    Money("per_million.cache_read", "Cache read", "Empty is as input."),
)


@view("/margins", OPERATORS)
async def show_margins(visit: Visit) -> Page:
    async with visit.read() as tx:
        names = await NamesById.read(tx, None)
        group_by = Choice("group_by", "Group by", options=_GROUPS)
        form = Form("Margins", [tenant_choice(names.tenants), *_RANGE, group_by, _EXCHANGE])
        if (query := await _query(visit, tx, form)) is None:
            return visit.show("margins.html", 400, form=form, report=None)
        grouping = form.values["group_by"]
        query = replace(query, tenant_id=form.values["tenant_id"], group_by=groups_named([grouping]))
        report = await margin_report(tx, query)
    return visit.show(
        "margins.html", form=form, report=report, names=names, grouping=_GROUPS[grouping], most=_MOST_ROWS
    )


@view("/margins/break-even", OPERATORS)
async def show_break_even(visit: Visit) -> Page:
    async with visit.read() as tx:
        models = {model: model for model, _ in await _members(tx)}
        model = Choice("model", "Model", options=models, blank="All with an hourly cost")
        mix = (
            Count(f"mix.{name}", f"{label} tokens")
            for name, label in (("input", "Input"), ("cache_read", "Cache read"), ("output", "Output"))
        )
        what_if: list[Field | str] = [*_RATES, "A usual request, in place of the model's real mix", *mix]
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


@view(_COSTS, OPERATORS)
async def show_costs(visit: Visit) -> Page:
    async with visit.read() as tx:
        models = list(dict.fromkeys(model for model, _ in await _members(tx)))
        model = visit.chosen("model", models)
        page = await list_costs(tx, visit.page_request, model=model)
        warnings = await standing_warnings(tx, model, Exchange())
    return visit.show("costs.html", page=page, models=models, warnings=warnings)


@form_view(f"{_COSTS}/new", OPERATOR_BILLING)
async def new_cost(visit: Visit) -> Page:
    async with visit.read() as tx:
        members = {(model, member): f"{member} of {model}" for model, member in await _members(tx)}
    linked = visit.query.get("model"), visit.query.get("member")
    form = Form(
        "Add a cost",
        [
            Choice("member", "Member", options=members, blank="Choose one", required=True, is_wide=True),
            CURRENCY,
            Field("note", "Note", "Such as the number of the supplier's bill."),
            *_RATES,
            Money("per_million.tier_multipliers.flex", "Flex tier", "Empty is 1.", unit="times"),
            Money("per_million.tier_multipliers.priority", "Priority tier", "Empty is 1.", unit="times"),
            f"Dates, in {visit.zone.key}",
            Moment("effective_from", "Starts", "It may be in the past. Empty is now.", zone=visit.zone),
            Moment("effective_until", "Ends", "Empty is when the next cost starts.", zone=visit.zone),
        ],
        submit="Add cost",
        back=_COSTS,
        intro="A cost is by the hour or by the token. It takes over from the member's last one.",
        initial={"currency": "USD", "member": linked if linked in members else None},
    )

    async def create(tx: Transaction) -> Cost:
        model, member = form.values["member"]
        _require_both_rates(form)
        return await service.create_cost(tx, form.new(NewCost, model=model, member=member))

    return await visit.save(form, create, "Cost added.")


@form_view(f"{_COSTS}/{{cost_id}}/end", OPERATOR_BILLING)
async def end_cost(visit: Visit, cost_id: str) -> Page:
    async with visit.read() as tx:
        cost = await get_cost(tx, cost_id)
    form = Form(
        f"End the cost of {cost.member} of {cost.model}",
        [Moment("at", "Ends", f"In {visit.zone.key}. It may be in the past. Empty is now.", zone=visit.zone)],
        submit="End cost",
        back=_COSTS,
        intro="The member then has no cost, so the margin of whatever it serves later is unknown.",
    )
    return await visit.save(form, lambda tx: service.end_cost(tx, cost.id, form.new(CostEnd)), "End set.")


@form_view(f"{_COSTS}/{{cost_id}}/withdraw", OPERATOR_BILLING)
async def withdraw_cost(visit: Visit, cost_id: str) -> Page:
    async with visit.read() as tx:
        cost = await get_cost(tx, cost_id)
    title = f"Withdraw the cost of {cost.member} of {cost.model}"
    intro = "This is for a mistake. Past margins change too, as if it had never been set."
    form = Form(title, submit="Withdraw", back=_COSTS, intro=intro, is_dangerous=True)
    return await visit.save(form, lambda tx: service.withdraw_cost(tx, cost.id), "Cost withdrawn.")


async def _members(tx: Transaction) -> Sequence[tuple[str, str]]:
    """Each model's members, and those that are gone but have had a cost."""
    present = {(name, member) for name, one in (await definitions(tx)).items() for member in one.member_names}
    return sorted(present | {(one.model, one.member) for one in await all_costs(tx)})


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
    _require_both_rates(form)
    return form.new(WhatIf)


def _require_both_rates(form: Form) -> None:
    if any(value is not None for name, value in form.values.items() if name.startswith("per_million")):
        for name in ("per_million.input", "per_million.output"):
            if form.values[name] is None:
                raise InvalidInputError.of(name, "is needed for a cost by the token.")
