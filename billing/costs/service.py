"""Sets, ends and withdraws costs. No bill depends on them, so unlike prices they may change the past."""

from datetime import UTC, datetime

from saltgate.billing.accounts.aliases import refuse_aliases
from saltgate.billing.accounts.audit import Action, audit
from saltgate.billing.core.clock import round_down, round_up
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_currency, checked_label, checked_time, optional_label
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.installation import lock_installation
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.costs.repository import all_costs, costs, get_cost
from saltgate.billing.costs.schemas import Cost, CostEnd, CostRates, NewCost, StoredCost
from saltgate.billing.costs.warnings import warnings_for_cost
from saltgate.billing.metering.repository import has_served
from saltgate.billing.models.repository import definitions
from saltgate.billing.prices.schemas import End


async def create_cost(tx: Transaction, new: NewCost) -> Cost:
    """Adds a cost, which takes over from the member's last one when it starts."""
    if (new.per_million is None) == (new.per_hour is None):
        raise InvalidInputError("A cost is either 'per_million' tokens or 'per_hour'.", param="per_hour")
    await lock_installation(tx)
    model = checked_label(new.model, "model")
    start = round_down(checked_time(new.effective_from or tx.now, "effective_from"))
    cost = StoredCost(
        id=new_id("cost", tx.now),
        model=model,
        member=await _checked_member(tx, model, new),
        per_million=new.per_million,
        per_hour=new.per_hour,
        currency=checked_currency(new.currency),
        effective_from=start,
        effective_until=new.effective_until and _checked_end(start, new.effective_until, "effective_until"),
        note=optional_label(new.note, "note"),
        created_at=tx.now,
        withdrawn_at=None,
    )
    await _refuse_to_interrupt(tx, cost)
    before = next((one for one in await all_costs(tx, model, cost.member) if one.covers(start)), None)
    await tx.add(costs, cost)
    was = before and CostRates(before.per_million, before.per_hour, before.currency)
    await audit(tx, "cost.create", None, cost.id, new, before=was, name=cost.name)
    created = await get_cost(tx, cost.id)
    tx.warnings.extend(await warnings_for_cost(tx, created))
    return created


async def end_cost(tx: Transaction, cost_id: str, end: CostEnd) -> Cost:
    """Ends a cost, or moves its end. The member then has no cost: an earlier one does not come back."""
    await lock_installation(tx)
    cost = await _standing(tx, cost_id)
    if cost.status == "ended" and end.at is None:
        return cost  # a repeated request must not make it last longer
    until = _checked_end(cost.effective_from, end.at or tx.now, "at")
    if cost.replaced_at and cost.replaced_at < until:
        raise ConflictError(f"Another cost took over at {_text(cost.replaced_at)}; end that one.")
    return await _set_end(tx, cost, until)


async def cancel_cost_end(tx: Transaction, cost_id: str) -> Cost:
    """Lets a cost run on until the next one starts, also if its end has passed."""
    await lock_installation(tx)
    return await _set_end(tx, await _standing(tx, cost_id), None)


async def withdraw_cost(tx: Transaction, cost_id: str) -> Cost:
    """Takes back a mistake. Reports are then as if the cost had never been set."""
    await lock_installation(tx)
    if (cost := await get_cost(tx, cost_id)).withdrawn_at is None:
        await tx.update(costs, costs.c.id == cost_id, withdrawn_at=tx.now)
        was = CostRates(cost.per_million, cost.per_hour, cost.currency)
        await audit(tx, "cost.withdraw", None, cost_id, before=was, name=cost.name)
        for one in await all_costs(tx, cost.model, cost.member):
            is_twin = one.effective_from == cost.effective_from and one.id < cost.id
            if is_twin and one.covers(cost.effective_from):
                again = f"The cost that it corrected, {one.rates_text}, applies again"
                tx.warn("earlier_cost", f"{again} unless you withdraw it too.")
    return await get_cost(tx, cost_id)


async def _standing(tx: Transaction, cost_id: str) -> Cost:
    if (cost := await get_cost(tx, cost_id)).withdrawn_at:
        raise ConflictError("This cost has been withdrawn, so it has nothing to end.")
    return cost


async def _set_end(tx: Transaction, cost: Cost, until: datetime | None) -> Cost:
    if until != cost.effective_until:
        await tx.update(costs, costs.c.id == cost.id, effective_until=until)
        action: Action = "cost.end" if until else "cost.cancel_end"
        await audit(tx, action, None, cost.id, End(until), before=cost, name=cost.name)
    return await get_cost(tx, cost.id)


async def _checked_member(tx: Transaction, model: str, new: NewCost) -> str:
    """A member that the model has, or once had: a supplier's last bill comes after its member is removed."""
    await refuse_aliases(tx, [model], "model")
    models, member = await definitions(tx), optional_label(new.member, "member")
    members = models[model].member_names if model in models else []
    if member is None and len(members) == 1:
        return members[0]
    if member in members:
        return member
    if member and (await all_costs(tx, model, member) or await has_served(tx, model, member)):
        if new.per_hour is not None and new.effective_until is None:
            raise InvalidInputError.of("effective_until", f"is needed, since {member!r} is a member no more.")
        return member
    if not members:
        known = ", ".join(models) or "none"
        raise InvalidInputError.of("model", f"must name a model, not {model!r}. The models: {known}.")
    raise InvalidInputError.of("member", f"must be a member of {model!r}: {', '.join(members)}.")


def _checked_end(start: datetime, end: datetime, param: str) -> datetime:
    if checked_time(end, param) <= start:
        raise InvalidInputError.of(param, f"must be after the cost's start, {_text(start)}.")
    return round_up(end)


async def _refuse_to_interrupt(tx: Transaction, new: StoredCost) -> None:
    """Refuses a cost in the middle of another, which the operator may expect to come back after it."""
    for old in await all_costs(tx, new.model, new.member):
        if new.effective_until and old.covers(new.effective_from) and old.covers(new.effective_until):
            raise ConflictError(
                f"This would replace {old.id} for good, and leave no cost from {_text(new.effective_until)}. "
                "Leave 'effective_until' out, and then set the next cost or end this one.",
                param="effective_until",
            )


def _text(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
