"""The name and logo under which tenants and the public see the service."""

import asyncio
import hashlib

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace
from sqlalchemy import Column, Integer, LargeBinary, select

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.logos import checked_logo
from saltgate.billing.core.fields import Label, optional_label, with_changes
from saltgate.billing.core.store.columns import table_of
from saltgate.billing.core.store.transaction import Transaction, values_of


class Brand(Struct, frozen=True):
    """`logo_version` is null without a logo. With `public_prices` null, they are public if sign-up is on."""

    name: str | None = None
    logo_version: str | None = None
    public_prices: bool | None = None

    @property
    def title(self) -> str:
        return self.name or "Saltgate"

    def shows_prices(self, *, takes_sign_ups: bool) -> bool:
        return takes_sign_ups if self.public_prices is None else self.public_prices


class BrandChange(Struct, frozen=True, forbid_unknown_fields=True):
    """A change to the brand. A field that is left out stays as it is. `logo` is a PNG, JPEG or WebP file."""

    name: Label | UnsetType | None = UNSET
    logo: bytes | UnsetType | None = UNSET
    public_prices: bool | UnsetType | None = UNSET


brand = table_of(
    "brand",
    Brand,
    Column("id", Integer, primary_key=True, autoincrement=False),  # there is one row
    Column("logo", LargeBinary),
)

_WITHOUT_LOGO = select(*brand.c[Brand.__struct_fields__])


async def get_brand(tx: Transaction) -> Brand:
    return Brand(*(await tx.connection.execute(_WITHOUT_LOGO)).one())


async def get_logo(tx: Transaction) -> bytes | None:
    logo: bytes | None = await tx.scalar_one(select(brand.c.logo))
    return logo


async def update_brand(tx: Transaction, change: BrandChange) -> Brand:
    before = Brand(*(await tx.connection.execute(_WITHOUT_LOGO.with_for_update())).one())
    after = with_changes(before, change, "logo")
    after = replace(after, name=optional_label(after.name, "name"))
    if change.logo is not UNSET:
        logo = None if change.logo is None else await asyncio.to_thread(checked_logo, change.logo)
        after = replace(after, logo_version=hashlib.sha256(logo).hexdigest()[:12] if logo else None)
        await tx.update(brand, logo=logo)
    await tx.update(brand, **values_of(after))
    await audit(tx, "brand.update", None, "brand", after, before=before)
    return after
