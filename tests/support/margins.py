"""A server of its own with some past usage, since a cost on the shared one would warn of others' prices."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from urllib.parse import urlsplit

from msgspec.structs import replace

from saltgate.billing.models.schemas import ModelDefinition
from saltgate.billing.models.service import record_fixed_models
from saltgate.billing.models.upstreams import UpstreamConfig
from saltgate.gateway.embedded import embedded_database_url
from saltgate.gateway.store import migrate
from tests.support.books import Books
from tests.support.server import MODEL, serve_upstream

DAY = {"from": "2025-03-01", "to": "2025-03-02"}


def serve_with_past_usage(folder, upstream):
    """At noon of `DAY`, its one member served 8M tokens of input and 2M of output, for 18 USD."""
    member = urlsplit(upstream.url).netloc

    async def fill():
        books.now = datetime(2025, 3, 1, 12, tzinfo=UTC)
        model = ModelDefinition(MODEL, upstreams=[UpstreamConfig(upstream.url, name=member)])
        await books.do(record_fixed_models, {MODEL: model})
        caller, price = await books.caller(), await books.price(model=MODEL)
        record = books.record(caller, price, uncached=8_000_000, output=2_000_000)
        await books.post(replace(record, member=member))
        await books.database.close()

    books = Books(embedded_database_url(folder / "data", announce=False))
    with ThreadPoolExecutor(1) as thread:  # Playwright keeps an event loop running in this one
        thread.submit(migrate, books.url).result()
        thread.submit(asyncio.run, fill()).result()
    server = serve_upstream(folder, upstream)
    server.member = member
    return server
