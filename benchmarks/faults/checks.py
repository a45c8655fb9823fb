"""Compares what the clients saw with the books. PostgreSQL does the work that grows with the records."""

import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import httpx
import psycopg

from benchmarks import servers
from benchmarks.faults.installation import ENGINE, Installation
from benchmarks.faults.seen import Seen, Tenant
from harness.programs import wait_for

_Database = psycopg.Connection[tuple[Any, ...]]

_MOST_EXAMPLES = 10
_SEEN = """
    CREATE TEMPORARY TABLE seen (
        id text, tenant_id text, ending text,
        uncached int, cache_read int, cache_write int, output int, cost numeric
    )"""
_QUERIES = {
    "{} finished and was told {}, but its record has {}": """
        SELECT id, told::text, recorded::text FROM (
            SELECT id,
                ROW(s.tenant_id, 'completed'::text, uncached, cache_read, cache_write, output, s.cost) told,
                ROW(
                    r.tenant_id, status, (tokens->>'uncached')::int, (tokens->>'cache_read')::int,
                    coalesce((tokens->'cache_write'->>'1h')::int, 0), (tokens->>'output')::int, r.cost
                ) recorded
            FROM seen s LEFT JOIN usage_records r USING (id) WHERE ending = 'finished'
        ) AS both_sides WHERE told IS DISTINCT FROM recorded""",
    "{} finished as {} requests": """
        SELECT id, count(*) FROM seen WHERE ending = 'finished' GROUP BY id HAVING count(*) > 1""",
    "{} has {} records": "SELECT id, count(*) FROM usage_records GROUP BY id HAVING count(*) > 1",
    "{} got an error, but cost {}": """
        SELECT id, r.cost FROM seen JOIN usage_records r USING (id) WHERE ending = 'failed' AND r.cost > 0""",
    # It leaves out an invoice's rounding up, which no request could have known of.
    "{} spent more than its credit: its balance fell to {}": """
        SELECT tenant_id, min(balance) FROM (
            SELECT tenant_id, sum(CASE credit WHEN 'tenant' THEN amount ELSE -amount END)
                OVER (PARTITION BY tenant_id ORDER BY id) AS balance
            FROM ledger_entries
            WHERE tenant_id IN (SELECT id FROM tenants WHERE billing = 'prepaid')
                AND (kind <> 'rounding' OR credit = 'tenant')
        ) AS balances GROUP BY tenant_id HAVING min(balance) < 0""",
    "{} was written off for {}": "SELECT amount, tenant_id FROM ledger_entries WHERE kind = 'write_off'",
}
_UNSEEN = """
    SELECT tenant_id, count(*) FROM usage_records r
    WHERE NOT EXISTS (SELECT FROM seen WHERE id = r.id) GROUP BY tenant_id"""
_USED = "SELECT tenant_id, sum(cost) FROM usage_records WHERE created_at < %s GROUP BY tenant_id"


def verdict(site: Installation, seen: Seen) -> tuple[list[str], str]:
    """All that is wrong, and what `saltgate reconcile` said."""
    problems = [*_settling_problems(site), *problems_in(site, seen)]
    books = servers.reconcile(site.folder, site.database_url)
    return problems + ([books.stdout + books.stderr] if books.returncode else []), books.stdout.strip()


def problems_in(site: Installation, seen: Seen) -> Iterator[str]:
    yield from seen.problems
    for (tenant_id, document), times in seen.writes.items():
        if times > 1:
            yield f"{tenant_id} paid {times} times to write document {document}"
    with psycopg.connect(site.database_url) as database:
        yield from _record_problems(database, seen)
        if site.has_closed_the_month:
            yield from _invoice_problems(database, site)
    yield from found_in(site.gateway.log, rb"Traceback.{0,2000}")[:3]


def found_in(log: Path, pattern: bytes) -> list[str]:
    """The log has a line for each request, so it is not read into memory."""
    with log.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        return [one.decode(errors="replace") for one in re.findall(pattern, text)]


def _settling_problems(site: Installation) -> Iterator[str]:
    """After the traffic nothing may be left held, and a prepaid tenant may spend just its balance."""

    def left_over() -> list[str]:
        try:
            counts = {
                name: site.gateway.metric(f"saltgate_{name}")
                for name in ("holds", "running_requests", "spooled_records")
            }
            found = [f"{count:.0f} {name} are left" for name, count in counts.items() if count]
            return found or [problem for tenant in site.prepaid for problem in _credit_problems(site, tenant)]
        except httpx.HTTPError as error:
            return [f"the gateway does not answer: {error}"]

    with suppress(AssertionError):
        wait_for(lambda: not left_over(), 30)
        return
    yield from left_over()


def _credit_problems(site: Installation, tenant: Tenant) -> Iterator[str]:
    """The refusal of far too dear a request states what may be spent."""
    balance = Decimal(site.gateway.admin("GET", f"/tenants/{tenant.id}")["balance"])
    body = {"model": ENGINE, "prompt": "x", "max_tokens": 2000, "n": 64}
    refusal = servers.request("POST", f"{site.gateway.url}/v1/completions", tenant.key, json=body).text
    if list(map(Decimal, re.findall(r"only (\S+) of", refusal))) != [max(balance, Decimal())]:
        yield f"{tenant.id} has {balance}, but is told {refusal}"


def _record_problems(database: _Database, seen: Seen) -> Iterator[str]:
    database.execute("SET work_mem = '256MB'")
    database.execute(_SEEN)
    with (
        database.cursor().copy("COPY seen FROM STDIN (FORMAT csv)") as copy,
        Path(seen.replies.name).open("rb") as file,
    ):
        while block := file.read(1 << 20):
            copy.write(block)
    database.execute("ANALYZE seen")
    for sentence, query in _QUERIES.items():
        rows = database.execute(
            f"SELECT count(*) OVER (), * FROM ({query}) AS found LIMIT {_MOST_EXAMPLES}"
        ).fetchall()
        yield from (sentence.format(*row[1:]) for row in rows)
        if rows and rows[0][0] > len(rows):
            yield f"and {rows[0][0] - len(rows)} more like that"
    for tenant_id, unseen in database.execute(_UNSEEN):
        if unseen > (unanswered := seen.unanswered[tenant_id]):
            yield f"{tenant_id} has {unseen} records that no client knows, for {unanswered} lost requests"


def _invoice_problems(database: _Database, site: Installation) -> Iterator[str]:
    for tenant_id, used in database.execute(_USED, [site.month_end]):
        invoices = site.gateway.admin("GET", "/invoices", params={"tenant_id": tenant_id})["data"]
        if (billed := [Decimal(one["usage_cost"]) for one in invoices]) != [used]:
            yield f"{tenant_id} used {used} in the month, but its invoices bill {billed}"
