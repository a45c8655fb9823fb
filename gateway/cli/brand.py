from typing import BinaryIO

import click
from msgspec.structs import replace

from saltgate.billing.accounts.brand import Brand, BrandChange, get_brand, update_brand
from saltgate.billing.accounts.logos import MOST_BYTES
from saltgate.billing.core.store.transaction import Transaction
from saltgate.gateway.cli.jobs import database_job, database_report
from saltgate.gateway.cli.options import from_options

_PUBLIC_PRICES = {"true": True, "false": False, "with-sign-up": None}


@click.group()
def brand() -> None:
    """Manage the name, logo and price list that tenants and the public see."""


@brand.command("show")
@database_report
async def show_brand(tx: Transaction) -> Brand:
    """Show the name, and whether there is a logo and a public price list."""
    return await get_brand(tx)


@brand.command("set")
@click.option("--name", metavar="TEXT", help="Empty is Saltgate.")
@click.option("--logo", type=click.File("rb"), help="A PNG, JPEG or WebP image.")
@click.option("--no-logo", is_flag=True, help="Remove the logo.")
@click.option("--public-prices", type=click.Choice(list(_PUBLIC_PRICES)), help="Whether anybody sees them.")
@database_job
async def change_brand(
    tx: Transaction, name: str | None, logo: BinaryIO | None, no_logo: bool, public_prices: str | None
) -> Brand:
    """Change what the options name, and leave the rest."""
    if logo and no_logo:
        raise click.UsageError("give --logo or --no-logo, not both")
    change = from_options(BrandChange, {"name": name})
    if logo or no_logo:
        change = replace(change, logo=logo.read(MOST_BYTES + 1) if logo else None)
    if public_prices:
        change = replace(change, public_prices=_PUBLIC_PRICES[public_prices])
    return await update_brand(tx, change)
