"""What members cost. Only operators see it."""

from collections.abc import Sequence

from saltgate.admin_ui.access import OPERATOR_BILLING, OPERATORS
from saltgate.admin_ui.forms.fields import Choice, Field, Moment, Money
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import CURRENCY
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.costs import service
from saltgate.billing.costs.exchange import Exchange
from saltgate.billing.costs.repository import all_costs, get_cost, list_costs
from saltgate.billing.costs.schemas import Cost, CostEnd, NewCost
from saltgate.billing.costs.warnings import standing_warnings
from saltgate.billing.models.repository import definitions
from saltgate.billing.prices.wording import time_text

_COSTS = "/margins/costs"

RATES: Sequence[Field | str] = (
    "By the hour",
    Money("per_hour", "For an hour", "It runs with or without traffic."),
    "By the token, for a million",
    Money("per_million.input", "Input"),
    Money("per_million.output", "Output"),
    Money("per_million.cache_read", "Cache read", "Empty is as input."),
)


@view(_COSTS, OPERATORS)
async def show_costs(visit: Visit) -> Page:
    async with visit.read() as tx:
        models = list(dict.fromkeys(model for model, _ in await members_of_models(tx)))
        model = visit.chosen("model", models)
        page = await list_costs(tx, visit.page_request, model=model)
        warnings = await standing_warnings(tx, model, Exchange())
    return visit.show("costs.html", page=page, models=models, warnings=warnings)


@form_view(f"{_COSTS}/new", OPERATOR_BILLING)
async def new_cost(visit: Visit) -> Page:
    async with visit.read() as tx:
        members = {(model, member): f"{member} of {model}" for model, member in await members_of_models(tx)}
    linked = visit.query.get("model"), visit.query.get("member")
    form = Form(
        "Add a cost",
        [
            Choice("member", "Member", options=members, blank="Choose one", required=True, is_wide=True),
            CURRENCY,
            Field("note", "Note", "Such as the number of the supplier's bill."),
            *RATES,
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
        require_both_rates(form)
        return await service.create_cost(tx, form.new(NewCost, model=model, member=member))

    return await visit.save(form, create, lambda cost: f"Cost added. {_in_words(visit, cost)}")


@form_view(f"{_COSTS}/{{cost_id}}/end", OPERATOR_BILLING)
async def end_cost(visit: Visit, cost_id: str) -> Page:
    async with visit.read() as tx:
        cost = await get_cost(tx, cost_id)
    form = Form(
        f"End the cost of {cost.name}",
        [Moment("at", "Ends", f"In {visit.zone.key}. It may be in the past. Empty is now.", zone=visit.zone)],
        submit="End cost",
        back=_COSTS,
        intro=f"{_in_words(visit, cost)} After its end, the margin of whatever the member serves is unknown.",
    )

    async def end(tx: Transaction) -> str:
        ended = await service.end_cost(tx, cost.id, form.new(CostEnd))
        if ended.effective_until == cost.effective_until:
            raise ConflictError("This cost has that end already, so nothing was changed.", param="at")
        return _in_words(visit, ended)

    return await visit.save(form, end, "End set. {}".format)


@form_view(f"{_COSTS}/{{cost_id}}/cancel-end", OPERATOR_BILLING)
async def cancel_cost_end(visit: Visit, cost_id: str) -> Page:
    async with visit.read() as tx:
        cost = await get_cost(tx, cost_id)
    intro = f"{_in_words(visit, cost)} Without an end, it runs on until the member's next cost starts."
    form = Form(
        f"Cancel the end of the cost of {cost.name}", submit="Cancel the end", back=_COSTS, intro=intro
    )
    done = "End cancelled." if cost.effective_until else "This cost had no end, so nothing was changed."
    return await visit.save(
        form, lambda tx: service.cancel_cost_end(tx, cost.id), lambda now: f"{done} {_in_words(visit, now)}"
    )


@form_view(f"{_COSTS}/{{cost_id}}/withdraw", OPERATOR_BILLING)
async def withdraw_cost(visit: Visit, cost_id: str) -> Page:
    async with visit.read() as tx:
        cost = await get_cost(tx, cost_id)
    intro = f"{_in_words(visit, cost)} Past margins change too, as if it had never been set."
    done = f"Withdrawn: {cost.rates_text} for {cost.name}."
    if cost.withdrawn_at:
        intro = done = "This cost has been withdrawn already."
    title = f"Withdraw the cost of {cost.name}"
    form = Form(title, submit="Withdraw", back=_COSTS, intro=intro, is_dangerous=True)
    return await visit.save(form, lambda tx: service.withdraw_cost(tx, cost.id), done)


def _in_words(visit: Visit, cost: Cost) -> str:
    until = f" until {time_text(cost.ends_at, visit.zone)}" if cost.ends_at else ""
    return f"{cost.name} costs {cost.rates_text} from {time_text(cost.effective_from, visit.zone)}{until}."


async def members_of_models(tx: Transaction) -> Sequence[tuple[str, str]]:
    """Each model's members, and those that are gone but have had a cost."""
    present = {(name, member) for name, one in (await definitions(tx)).items() for member in one.member_names}
    return sorted(present | {(one.model, one.member) for one in await all_costs(tx)})


def require_both_rates(form: Form) -> None:
    if any(value is not None for name, value in form.values.items() if name.startswith("per_million")):
        for name in ("per_million.input", "per_million.output"):
            if form.values[name] is None:
                raise InvalidInputError.of(name, "is needed for a cost by the token.")
