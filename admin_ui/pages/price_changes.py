"""Setting a price. It can be tried on last month's bills first."""

from typing import Any

from msgspec.structs import asdict

from saltgate.admin_ui.access import OPERATOR_BILLING
from saltgate.admin_ui.formats import meter_name
from saltgate.admin_ui.forms.fields import Count, Field, Moment, Money
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import tenant_choice
from saltgate.admin_ui.visit import Page, Visit, form_view
from saltgate.billing.accounts.repository import NamesById, get_tenant
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.repricing import reprice_last_month
from saltgate.billing.operations.pricing import set_price
from saltgate.billing.prices import repository, service
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.meters import unit_meters
from saltgate.billing.prices.outcomes import price_outcome
from saltgate.billing.prices.schemas import NewPrice, Price
from saltgate.billing.prices.tiers import TierMultipliers
from saltgate.billing.prices.timeline import refuse_the_past
from saltgate.billing.prices.ttl import ttl_seconds
from saltgate.billing.prices.wording import price_text

_FORM = "price_form.html"
_WRITE = "per_million.cache_write"
_TIERS = "tier_multipliers"
_MOST_KINDS_TOLD = 6
_LEASE_TERMS = [
    Count("min_cache_tokens", "Shortest prefix to lease", required=True, unit="tokens"),
    Field("implicit_ttl", "Lifetime without a marker", "For OpenAI's APIs, if it is sold. Empty is none."),
]


@form_view("/prices/new", OPERATOR_BILLING)
async def new_price(visit: Visit) -> Page:
    async with visit.read() as tx:
        names, book = await NamesById.read(tx, None), await repository.book_for(tx, visit.tenant_filter)
        basis = await _basis(visit, tx, book)
    form = _price_form(visit, names, basis)

    async def preview() -> Page:
        async with visit.read() as tx:
            price = await service.checked_price(tx, _new_price(form))
            refuse_the_past(price, tx.now)
            repricing = await reprice_last_month(tx, [price])
        return visit.show(_FORM, form=form, repricing=repricing, names=names)

    async def save(tx: Transaction) -> str:
        proposed = await service.checked_price(tx, new := _new_price(form))
        before = (await repository.book_for(tx, proposed.tenant_id)).paid_at_start_of(proposed)
        price = await set_price(tx, new)
        outcome = await price_outcome(tx, await repository.whole_book(tx), price, price.effective_from)
        return f"{outcome} It replaces {price_text(before)}." if before else outcome

    if visit.was_pressed("preview"):
        return await visit.submit(form, preview, _FORM)
    return await visit.save(form, save, "Price set. {}".format, confirm=str, template=_FORM)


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
        submit="Set price",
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
