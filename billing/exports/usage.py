"""A row for each request."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import Select, Text, select

from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.core.ids import ids_from
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import matching
from saltgate.billing.exports.schemas import BATCH, UNIT_COLUMNS, Batches, Columns, Selection
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.metering.record_times import ID_LEEWAY, admitted_between
from saltgate.billing.metering.repository import pruning_horizon, refuse_if_pruned
from saltgate.billing.metering.tables import usage_records, usage_rollups
from saltgate.billing.prices.meters import unit_meters
from saltgate.billing.prices.tokens import Tokens

COLUMNS: Columns = {
    "request_id": "code",
    "created_at": "time",
    "finished_at": "time",
    "tenant_id": "code",
    "tenant_name": "text",
    "key_id": "code",
    "key_name": "text",
    "model": "text",
    "route": "code",
    "status": "code",
    "tier": "code",
    "uncached_tokens": "count",
    "cache_read_tokens": "count",
    "cache_write_tokens": "count",
    "cache_write_by_ttl": "code",
    "output_tokens": "count",
    "estimated": "flag",
    "price_id": "code",
    "cost": "amount",
    "currency": "code",
    "invoice_number": "code",
    **UNIT_COLUMNS,
    "end_user": "text",
    "tags": "text",  # a JSON list
}

_UNIT_METERS = unit_meters()
_TOKENS = msgspec.json.Decoder(Tokens)

_records, _rollups = usage_records.c, usage_rollups.c


async def usage_rows(database: Database, selection: Selection) -> Batches:
    """Yield the rows in batches, each from its own transaction, so that a slow reader holds none open."""
    async with database.read() as tx:
        names = await NamesById.read(tx, selection.tenant_id)
    query = _query(selection, tx.now)
    after = ids_from("req", selection.start - ID_LEEWAY) if selection.start else ""
    while True:
        async with database.read() as tx:
            records = (await tx.connection.execute(query.where(_records.id > after))).all()
            if (horizon := await pruning_horizon(tx)) and after < ids_from("req", horizon):
                instead = "use the format 'focus', which has all usage"
                await refuse_if_pruned(
                    tx, selection.tenant_id, selection.start, selection.end, param="from", instead=instead
                )
        if not records:
            return
        yield [_row(record, names) for record in records]
        after = records[-1].id


def _query(selection: Selection, now: datetime) -> Select[Any]:
    # A quarter of an hour in one epoch is on one invoice, whole.
    its_invoice = (
        select(_rollups.invoice_id)
        .where(_rollups.tenant_id == _records.tenant_id, _rollups.billing_epoch == _records.billing_epoch)
        .where(_rollups.start <= _records.created_at)
        .order_by(_rollups.start.desc())
        .limit(1)
        .correlate(usage_records)
    )
    number = select(invoices.c.number).where(invoices.c.id == its_invoice.scalar_subquery())
    before = "id", "created_at", "finished_at", "tenant_id", "key_id", "model", "route", "status", "tier"
    after = "estimated", "price_id", "cost", "currency"
    columns: list[Any] = [_records.tokens.cast(Text), *_records["units", "end_user", "tags", *before, *after]]
    query = select(*columns, number.scalar_subquery())
    query = query.where(*matching(usage_records, tenant_id=selection.tenant_id), _records.created_at <= now)
    query = query.where(*admitted_between(selection.start, selection.end), *selection.records.conditions())
    return query.order_by(_records.id).limit(BATCH)


def _row(record: Sequence[Any], names: NamesById) -> tuple[object, ...]:
    counts, units, end_user, tags, request_id, start, end, *rest = record
    tenant_id, key_id, model, route, status, tier, *rest = rest
    tokens = _TOKENS.decode(counts)
    writes = tokens.cache_write
    return (
        *(request_id, start, end),
        *(tenant_id, names.tenants.get(tenant_id), key_id, names.keys.get(key_id)),
        *(model, route, status, tier),
        *(tokens.uncached, tokens.cache_read, sum(writes.values())),
        " ".join(f"{ttl}={count}" for ttl, count in writes.items()) if writes else None,
        tokens.output,
        *rest,
        *[units.get(meter, 0) if units else 0 for meter in _UNIT_METERS],
        end_user,
        msgspec.json.encode(tags).decode() if tags else None,
    )
