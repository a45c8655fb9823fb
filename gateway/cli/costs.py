from typing import Any

import click
from msgspec.structs import asdict

from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.costs import repository, service
from saltgate.billing.costs.break_even import BreakEvenReport, WhatIf, break_even_report
from saltgate.billing.costs.margins import MarginReport, margin_report
from saltgate.billing.costs.query import MarginQuery
from saltgate.billing.costs.schemas import Cost, CostEnd, CostWithWarnings, NewCost
from saltgate.gateway.cli.jobs import database_job, database_report
from saltgate.gateway.cli.options import api_time
from saltgate.gateway.cli.settings import together
from saltgate.gateway.validation import validated

_TIME = "Or a date, in the billing time zone."

_rate_options = together(
    click.option("--per-hour", metavar="AMOUNT", help="For a machine, with or without traffic."),
    click.option("--input", metavar="RATE", help="For a million prompt tokens."),
    click.option("--output", metavar="RATE", help="For a million generated tokens."),
    click.option("--cache-read", metavar="RATE", help="For a million read from a cache.  [default: --input]"),
    click.option("--flex", metavar="FACTOR", help="What the flex tier costs beside those.  [default: 1]"),
    click.option("--priority", metavar="FACTOR", help="The same for the priority tier.  [default: 1]"),
    click.option("--currency", help="[default: USD]"),
)
_range_options = together(
    click.option("--from", "start", default="", metavar="TIME", help=f"{_TIME}  [default: 30 days before]"),
    click.option("--to", "end", default="", metavar="TIME", help="Not included.  [default: now]"),
    click.option(
        "--exchange", multiple=True, metavar="FROM:TO:RATE", help="Such as EUR:USD:1.08. Repeatable."
    ),
)


@click.group()
def costs() -> None:
    """Set what members cost, and report margins."""


@costs.command("create")
@click.argument("model")
@click.argument("member", required=False)
@_rate_options
@click.option("--effective-from", metavar="TIME", help=f"{_TIME} It may be in the past.  [default: now]")
@click.option("--effective-until", metavar="TIME", help="[default: until the next cost]")
@click.option("--note", help="Such as the number of the supplier's bill.")
@database_job
async def create_cost(tx: Transaction, **fields: Any) -> CostWithWarnings:
    """Add a cost by the token or by the hour. MEMBER is needed if the model has several."""
    times = {name: await api_time(tx, name, fields[name]) for name in ("effective_from", "effective_until")}
    cost = await service.create_cost(tx, validated(NewCost, _body(fields | times)))
    return CostWithWarnings(**asdict(cost), warnings=tx.warnings)


@costs.command("list")
@click.option("--model", help="Only this model's.")
@click.option("--member", help="Only those of members with this name.")
@database_report
async def list_costs(tx: Transaction, model: str | None, member: str | None) -> list[Cost]:
    """List past, present and future costs."""
    return await repository.all_costs(tx, model, member)


@costs.command("end")
@click.argument("cost_id")
@click.option("--at", metavar="TIME", help=f"{_TIME} It may be in the past.  [default: now]")
@database_job
async def end_cost(tx: Transaction, cost_id: str, at: str | None) -> Cost:
    """End a cost, as when a machine is given back."""
    return await service.end_cost(tx, cost_id, validated(CostEnd, {"at": await api_time(tx, "at", at)}))


@costs.command("cancel-end")
@click.argument("cost_id")
@database_job
async def cancel_cost_end(tx: Transaction, cost_id: str) -> Cost:
    """Let a cost run on until the next one starts."""
    return await service.cancel_cost_end(tx, cost_id)


@costs.command("withdraw")
@click.argument("cost_id")
@database_job
async def withdraw_cost(tx: Transaction, cost_id: str) -> Cost:
    """Take back a cost that was a mistake, as if it had never been set."""
    return await service.withdraw_cost(tx, cost_id)


@costs.command("margins")
@click.option(
    "--group-by", multiple=True, metavar="model|member|tenant", help="Repeatable.  [default: model]"
)
@click.option("--model", help="Only this model's.")
@click.option("--tenant", help="Only this tenant's: an id or a name.")
@_range_options
@database_report
async def report_margins(tx: Transaction, **options: Any) -> MarginReport:
    """Report revenue, cost and margin, and warn of prices below cost."""
    return await margin_report(tx, MarginQuery.parse(timezone=(await get_settings(tx)).zone.key, **options))


@costs.command("break-even")
@click.argument("model", required=False)
@_rate_options
@click.option("--mix", metavar="INPUT:CACHE_READ:OUTPUT", help="Tokens, in place of the model's real mix.")
@_range_options
@database_report
async def report_break_even(
    tx: Transaction, model: str | None, start: str, end: str, exchange: tuple[str, ...], **fields: Any
) -> BreakEvenReport:
    """Say from what volume an hourly member beats one that is paid by the token.

    A cost that is given here is compared too, as a what-if.
    """
    zone = (await get_settings(tx)).zone.key
    query = MarginQuery.parse(start=start, end=end, timezone=zone, exchange=exchange, model=model)
    if all(value is None for value in fields.values()):
        return await break_even_report(tx, query)
    if fields["mix"] is not None:
        if len(counts := fields["mix"].split(":")) != 3:
            raise click.UsageError("--mix takes three counts, such as 800:0:200")
        fields["mix"] = dict(zip(("input", "cache_read", "output"), counts, strict=True))
    return await break_even_report(
        tx, query, validated(WhatIf, _body(fields | {"model": model}), strict=False)
    )


def _body(options: dict[str, Any]) -> dict[str, Any]:
    """The options as the operator API's body."""

    def taken(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := options.pop(name)) is not None}

    rates, factors = taken("input", "output", "cache_read"), taken("flex", "priority")
    return options | {"per_million": rates | {"tier_multipliers": factors} if rates or factors else None}
