"""Setting, importing and withdrawing prices. A change can be tried on last month's bills first."""

import asyncio
import base64
from typing import Any

from msgspec.structs import asdict

from saltgate.admin_ui.access import OPERATOR_BILLING
from saltgate.admin_ui.formats import meter_name
from saltgate.admin_ui.forms.fields import Choice, Count, Field, Moment, Money, Upload
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import tenant_choice
from saltgate.admin_ui.visit import Page, Visit, form_view
from saltgate.billing.accounts.repository import NamesById, get_tenant
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.costs.warnings import warnings_for_prices, with_cost_warnings
from saltgate.billing.invoices.repricing import reprice_last_month
from saltgate.billing.prices import repository, service
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.importing.schemas import ImportOptions
from saltgate.billing.prices.importing.service import import_prices
from saltgate.billing.prices.importing.table import read_table
from saltgate.billing.prices.meters import unit_meters
from saltgate.billing.prices.schemas import NewPrice, Price
from saltgate.billing.prices.tiers import TierMultipliers
from saltgate.billing.prices.timeline import refuse_the_past
from saltgate.billing.prices.ttl import ttl_seconds

_WRITE = "per_million.cache_write"
_TIERS = "tier_multipliers"
_MOST_FILE_BYTES = 1024 * 1024
_MOST_KINDS_TOLD = 6
_LEASE_TERMS = [
    Count("min_cache_tokens", "Shortest prefix to lease", required=True, unit="tokens"),
    Field("implicit_ttl", "Lifetime without a marker", "For OpenAI's APIs, if it is sold. Empty is none."),
]


@form_view("/prices/new", OPERATOR_BILLING)
async def new_price(visit: Visit) -> Page:
    async with visit.read() as tx:
        names, book = await NamesById.read(tx, None), PriceBook(await repository.all_prices(tx))
        basis = await _basis(visit, tx, book)
    form = _price_form(visit, names, basis)

    async def act() -> Page:
        new = _new_price(form)
        async with visit.read() as tx:
            price = await service.checked_price(tx, new)
            refuse_the_past(price, tx.now)
            below_cost = (one.message for one in await warnings_for_prices(tx, [price]))
            warning = " ".join([_warning(visit, book, price), *below_cost]).strip()
            # A price that has started cannot be taken back, so a warning is shown before it is saved.
            if not visit.was_pressed("save") or warning not in ("", (visit.posted or {}).get("warned")):
                repricing = await reprice_last_month(tx, [price])
                return visit.show(
                    "price_form.html", form=form, repricing=repricing, names=names, warning=warning
                )
        async with visit.change() as tx:
            price = await service.create_price(tx, new)
        return visit.go("/prices", "Price scheduled." if price.effective_from > tx.now else "Price set.")

    return await visit.submit(form, act, "price_form.html", repricing=None, warning="")


@form_view("/prices/{price_id}/withdraw", OPERATOR_BILLING)
async def withdraw_price(visit: Visit, price_id: str) -> Page:
    async with visit.read() as tx:
        price = await repository.get_price(tx, price_id)
    intro = f"It would have started on {price.effective_from.astimezone(visit.zone):%-d %B %Y at %H:%M}."
    title = f"Withdraw the scheduled price of {price.model}"
    form = Form(title, submit="Withdraw", back="/prices", intro=intro, is_dangerous=True)
    return await visit.save(form, lambda tx: service.withdraw_price(tx, price.id), "Price withdrawn.")


@form_view("/prices/import", OPERATOR_BILLING)
async def import_price_list(visit: Visit) -> Page:
    form = Form(
        "Import prices",
        [
            Upload(
                "file",
                "CSV file",
                "As your spreadsheet saves it.",
                is_wide=True,
                attributes={"accept": ".csv,.tsv,.txt"},
            ),
            Choice(
                "decimal",
                "Decimal mark",
                options={"point": "Point: 1.25", "comma": "Comma: 1,25"},
                blank="As the file shows",
            ),
            Choice(
                "date_order",
                "Dates",
                options={"dmy": "Day first", "mdy": "Month first"},
                blank="As the file shows",
            ),
        ],
        back="/prices",
    )
    # A browser cannot be given a file back, so the page carries the one that was checked.
    content, is_new = _file_of(visit)
    kept = base64.urlsafe_b64encode(content).decode() if len(content) <= _MOST_FILE_BYTES else ""

    async def act() -> Page:
        if not 0 < len(content) <= _MOST_FILE_BYTES:
            raise InvalidInputError("Choose a file that is not empty, of up to 1 MB.", param="file")
        table = await asyncio.to_thread(read_table, content)
        dry_run = is_new or not visit.was_pressed("save")
        options = ImportOptions(dry_run, form.values["decimal"], form.values["date_order"])
        async with visit.read() if options.dry_run else visit.change() as tx:
            result = await import_prices(tx, table, options)
        if result.applied:
            return visit.go("/prices", f"Prices imported: {len(result.prices):,}.")
        async with visit.read() as tx:
            result = await with_cost_warnings(tx, result)
            repricing = await reprice_last_month(tx, [one.price for one in result.prices])
            names = await NamesById.read(tx, None)
        status = 400 if result.errors else 200
        return visit.show(
            "price_import.html", status, form=form, kept=kept, result=result, repricing=repricing, names=names
        )

    return await visit.submit(form, act, "price_import.html", kept=kept, result=None)


def _file_of(visit: Visit) -> tuple[bytes, bool]:
    """The content of the file to import, and whether it was chosen just now."""
    posted = visit.posted or {}
    if isinstance(chosen := posted.get("file"), bytes) and chosen:
        return chosen, True
    try:
        return base64.urlsafe_b64decode(posted.get("kept", "")), False
    except ValueError:
        return b"", False


async def _basis(visit: Visit, tx: Transaction, book: PriceBook) -> Price | None:
    """The price that the form starts from."""
    if like := visit.query.get("like"):
        return await repository.get_price(tx, like)
    tenant = await get_tenant(tx, visit.tenant_filter) if visit.tenant_filter else None
    if model := _model(visit):
        return book.in_force(model, tenant, tx.now) if tenant else book.latest(model, "USD", None, tx.now)
    return None


def _model(visit: Visit) -> str:
    """The model that a link names, or else the first."""
    return visit.query.get("model") or next(iter(visit.gateway.models), "")


def _warning(visit: Visit, book: PriceBook, price: Price) -> str:
    if (before := book.paid_at_start_of(price)) and (ended := before.ttls_not_in(price)):
        return (
            f"This ends the sale of cache writes for {', '.join(ended)}. Requests for them will be refused."
        )
    return "" if price.model in visit.gateway.models else "This server serves no model of that name."


def _price_form(visit: Visit, names: NamesById, basis: Price | None) -> Form:
    served = visit.gateway.models
    initial: dict[str, Any] = asdict(basis or NewPrice(_model(visit), service.STARTER_RATES))
    initial |= {"effective_from": None, "tenant_id": visit.query.get("tenant_id") or initial["tenant_id"]}
    if initial["tenant_id"]:
        initial["currency"] = None
    ttls = sorted((service.STARTER_RATES.ttls() | initial["per_million"].ttls()).items())
    if not basis:
        del initial["per_million"]
    kinds = visit.gateway.kinds
    encoders = {name: kind for name, kind in kinds.items() if kind != "generation"}
    # The model that a link names decides the fields. Any other may be typed in its place.
    own_kind = encoders.get(initial["model"]) if visit.query.keys() & {"model", "like"} else None
    told = ", ".join(f"{name} is for {kind}" for name, kind in list(encoders.items())[:_MOST_KINDS_TOLD])
    hint = f"This model is for {own_kind}, so only its input is billed." if own_kind else told and f"{told}."
    return Form(
        "Set a price",
        [
            Field("model", "Model", hint, required=True, suggestions=served, is_wide=True),
            tenant_choice(names.tenants, blank="All: the list price"),
            Field("currency", "Currency", "Empty is the tenant's, or USD."),
            "For a million tokens, in that currency",
            Money("per_million.input", "Input", required=True),
            *([] if own_kind else _generation_rates([ttl for _, ttl in ttls])),
            "For other units. One left empty is not sold",
            *(
                Money(f"unit_rates.{name}", meter_name(name), f"For {meter.unit}.", unit=meter.per_text)
                for name, meter in unit_meters().items()
            ),
            "Service tiers, as multiples of those rates. One left empty is not sold",
            *(
                Money(f"{_TIERS}.{tier}", tier.capitalize(), unit="times")
                for tier in TierMultipliers.__struct_fields__
            ),
            "Terms",
            *([] if own_kind else _LEASE_TERMS),
            Moment("effective_from", "Starts", f"In {visit.zone.key}. Empty is now.", zone=visit.zone),
        ],
        back="/prices",
        intro="A price is never edited. This one takes over when it starts, for new requests.",
        initial=initial,
    )


def _generation_rates(ttls: list[str]) -> list[Field | str]:
    hint = "Empty for embedding or reranking."
    return [
        Money("per_million.output", "Output", hint),
        Money("per_million.cache_read", "Cache read", hint),
        "For a million tokens written to the cache. A lifetime left empty is not sold",
        *(Money(f"{_WRITE}.{ttl}", f"Write for {ttl}") for ttl in ttls),
        Field("other_ttl", "Another lifetime", "Such as 90s, 15m or 24h."),
        Money("other_rate", "Write for that lifetime"),
    ]


def _new_price(form: Form) -> NewPrice:
    ttl, rate = form.values.pop("other_ttl", None), form.values.pop("other_rate", None)
    if (ttl is None) != (rate is None):
        message = "Give both the lifetime and its price."
        raise InvalidInputError(message, param="other_rate" if ttl else "other_ttl")
    if ttl:
        ttl_seconds(ttl, "other_ttl")
        if form.values.get(f"{_WRITE}.{ttl}") is not None:
            raise InvalidInputError(f"{ttl} has a price above already.", param="other_ttl")
        form.values[f"{_WRITE}.{ttl}"] = rate
    may_be_off = (name for name in form.values if name.startswith((_TIERS, "implicit_ttl")))
    return form.new(NewPrice, **{name: form.values[name] for name in may_be_off})
