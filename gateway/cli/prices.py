from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

import click
import msgspec

from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.costs.warnings import with_cost_warnings
from saltgate.billing.operations.pricing import set_price
from saltgate.billing.prices import endings, repository, service
from saltgate.billing.prices.importing.schemas import DateOrder, DecimalMark, ImportOptions, PriceImport
from saltgate.billing.prices.importing.service import import_prices
from saltgate.billing.prices.importing.table import read_table
from saltgate.billing.prices.meters import unit_meters
from saltgate.billing.prices.schemas import NewEnd, NewPrice, Price
from saltgate.gateway.cli.jobs import database_job, every_page
from saltgate.gateway.cli.options import api_time
from saltgate.gateway.cli.settings import choice_of
from saltgate.gateway.validation import validated


@click.group()
def prices() -> None:
    """Manage prices. Rates are per million tokens."""


def _unit_rate_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds an option for the rate of each meter that is no token class."""
    for name, meter in unit_meters().items():
        flag, text = f"--{name.replace('_', '-')}", f"For {meter.unit}, {meter.per_text}."
        command = click.option(flag, metavar="RATE", help=text)(command)
    return command


@prices.command("create")
@click.argument("model")
@click.option("--input", "input_rate", required=True, metavar="RATE", help="For uncached prompt tokens.")
@click.option("--output", metavar="RATE", help="For generated tokens. Embedding and reranking have none.")
@click.option("--cache-read", metavar="RATE", help="For prompt tokens read from the cache.")
@click.option("--cache-write", multiple=True, metavar="TTL=RATE", help="Such as 5m=1.25. Repeatable.")
@_unit_rate_options
@click.option("--tenant", help="An id or a name. Without it, this is the list price.")
@click.option("--currency", help="[default: the tenant's, or USD]")
@click.option("--effective-from", metavar="TIME", help="Or a date, in the billing time zone.  [default: now]")
@click.option("--min-cache-tokens", type=int, help="The shortest cache write.  [default: 1024]")
@click.option("--implicit-ttl", metavar="TTL|off", help="Of writes that nobody marked.  [default: 30m]")
@click.option(
    "--tier",
    multiple=True,
    metavar="TIER=FACTOR|off",
    help="Repeatable.  Without any, they stay as they are.",
)
@database_job
async def create_price(
    tx: Transaction,
    input_rate: str,
    output: str | None,
    cache_read: str | None,
    cache_write: tuple[str, ...],
    tier: tuple[str, ...],
    effective_from: str | None,
    implicit_ttl: str | None,
    **fields: object,
) -> Price:
    """Add a price, which takes over from the one before it."""
    writes, factors = _pairs(cache_write, "--cache-write", "TTL"), _pairs(tier, "--tier", "tier")
    rates = {"input": input_rate, "output": output, "cache_read": cache_read, "cache_write": writes}
    fields |= {
        "per_million": rates,
        "unit_rates": {meter: rate for meter in unit_meters() if (rate := fields.pop(meter))} or None,
        "effective_from": await api_time(tx, "effective_from", effective_from),
        "implicit_ttl": implicit_ttl,
        "tier_multipliers": {name: None if one == "off" else one for name, one in factors.items()},
    }
    price = validated(NewPrice, fields)
    if implicit_ttl == "off":
        price = msgspec.structs.replace(price, implicit_ttl=None)
    checked = await service.checked_price(tx, price)
    before = (await repository.book_for(tx, checked.tenant_id, checked.model)).paid_at_start_of(checked)
    if before and not tier:
        price = msgspec.structs.replace(price, tier_multipliers=before.tier_multipliers)
    return await set_price(tx, price)


def _pairs(given: tuple[str, ...], flag: str, noun: str) -> dict[str, str]:
    pairs = {name: value for name, _, value in (pair.partition("=") for pair in given)}
    if len(pairs) < len(given):
        raise click.UsageError(f"{flag} gives the same {noun} twice")
    return pairs


@prices.command("import")
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Show what would change, and store nothing.")
@click.option("--decimal", type=choice_of(DecimalMark), help="If the file leaves it in doubt.")
@click.option("--date-order", type=choice_of(DateOrder), help="If the file leaves it in doubt.")
@database_job
async def import_price_list(tx: Transaction, file: BinaryIO, **options: Any) -> PriceImport:
    """Add the prices in a CSV file: all of them, or none if a row has an error.

    Its columns are model, input, output and cache_read, and any of cache_write_<ttl>, tenant, currency,
    effective_from, min_cache_tokens, implicit_ttl and notes. An embedding or reranking model needs only
    input.
    """
    result = await import_prices(tx, read_table(file.read()), ImportOptions(**options))
    if result.errors:
        raise click.ClickException("\n".join(["Nothing was imported.", *map(str, result.errors)]))
    result = await with_cost_warnings(tx, result)
    for problem in result.warnings:
        tx.warn("row", str(problem))
    return result


@prices.command("list")
@click.option("--model", help="Only this model's.")
@click.option("--tenant", help="Only this tenant's own: an id or a name.")
@database_job
async def list_prices(tx: Transaction, model: str | None, tenant_id: str | None) -> list[Price]:
    """List past, present and future prices."""
    return await every_page(partial(repository.list_prices, tx, model=model, tenant_id=tenant_id))


@prices.command("withdraw")
@click.argument("price_id")
@database_job
async def withdraw_price(tx: Transaction, price_id: str) -> Price:
    """Withdraw a price that has not started. Nothing then changes at its start."""
    return await service.withdraw_price(tx, price_id)


@prices.command("end")
@click.argument("price_id")
@click.option("--at", metavar="TIME", help="Or a date, in the billing time zone.  [default: now]")
@database_job
async def end_price(tx: Transaction, price_id: str, at: str | None) -> Price:
    """End a tenant's own price, or move its end. The list price then applies."""
    return await endings.end_price(tx, price_id, validated(NewEnd, {"at": await api_time(tx, "at", at)}))


@prices.command("cancel-end")
@click.argument("price_id")
@database_job
async def cancel_price_end(tx: Transaction, price_id: str) -> Price:
    """Cancel an end that has not come yet."""
    return await endings.cancel_price_end(tx, price_id)
