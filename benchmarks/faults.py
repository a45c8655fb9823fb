"""Two workers on PostgreSQL and Redis, under traffic and faults. Exits 1 if the bill is not exact."""

import asyncio
import random
import re
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import accumulate, chain, count, cycle, islice
from pathlib import Path
from typing import Any

import aiohttp
import click
import httpx
import msgspec
import psutil

from benchmarks import servers
from benchmarks.shifted_clock import set_clock
from benchmarks.traffic import MODEL, Client, Seen, Usage
from harness.programs import Postgres, Redis, running_postgres, running_redis, wait_for
from saltgate.billing.core.amounts import Amount, restore_amount
from saltgate.billing.core.clock import system_clock
from saltgate.billing.core.months import Calendar
from saltgate.billing.invoices.closing import GRACE
from saltgate.billing.ledger.schemas import LedgerEntry
from saltgate.gateway.admission.operations import SILENCE_MS

CLIENTS = 24
TENANTS = 6
RATES = {"input": "1", "cache_read": "0.1", "output": "5", "cache_write": {"1h": "2"}}
TOP_UP = "0.0005"  # twice a second, which keeps the prepaid tenants on the edge of their credit
MOST_SECONDS = 1800


@dataclass
class Faults:
    gateway: servers.Saltgate
    postgres: Postgres
    standby: Postgres
    redis: Redis
    clock_file: Path
    month_end: datetime
    has_closed_the_month: bool = False

    def in_turn(self) -> Iterator[Callable[[], None]]:
        """Each kind, again and again. Only one month ends, since no lease would outlast the next."""
        kinds = [
            self.kill_a_worker,
            self.empty_redis,
            self.stop_postgres,
            self.kill_the_engine,
            self.crash_postgres_and_kill_a_worker,
            self.restart_redis_from_an_old_snapshot,
            self.stop_postgres_and_empty_redis,
            self.kill_both_workers_and_empty_redis,
            self.freeze_redis_until_holds_would_expire,
            self.freeze_the_engine,
            self.freeze_a_worker,
            self.fail_postgres_over,
        ]
        return chain(kinds, [self.close_the_month], cycle(kinds))

    def kill_a_worker(self) -> None:
        random.choice(self.gateway.workers()).kill()

    def kill_the_engine(self) -> None:
        [engine] = self.gateway.children("saltgate.engine.process")
        engine.kill()

    def freeze_a_worker(self) -> None:
        _freeze_until_replaced(random.choice(self.gateway.workers()))

    def freeze_the_engine(self) -> None:
        _freeze_until_replaced(*self.gateway.children("saltgate.engine.process"))

    def fail_postgres_over(self) -> None:
        self.postgres.fail_over_to(self.standby)
        self.postgres, self.standby = self.standby, self.postgres

    def close_the_month(self) -> None:
        """Requests run across midnight, and while the workers close the books by themselves."""
        set_clock(self.clock_file, self.month_end - timedelta(seconds=2))
        time.sleep(4)
        set_clock(self.clock_file, self.month_end + GRACE)
        wait_for(lambda: len(self.gateway.admin("GET", "/invoices")["data"]) >= TENANTS, 120)
        self.has_closed_the_month = True

    def empty_redis(self) -> None:
        self.redis.run("FLUSHALL")

    def stop_postgres(self) -> None:
        self._without_postgres(lambda: None)

    def crash_postgres_and_kill_a_worker(self) -> None:
        self._without_postgres(self.kill_a_worker, crash=True)

    def stop_postgres_and_empty_redis(self) -> None:
        self._without_postgres(self.empty_redis)

    def restart_redis_from_an_old_snapshot(self) -> None:
        self.redis.run("SAVE")
        time.sleep(1)
        self.redis.stop()
        self.redis.start()

    def kill_both_workers_and_empty_redis(self) -> None:
        for worker in self.gateway.workers():
            worker.kill()
        self.empty_redis()

    def freeze_redis_until_holds_would_expire(self) -> None:
        self.redis.process.send_signal(signal.SIGSTOP)
        time.sleep(SILENCE_MS / 1000 + 2)
        self.redis.process.send_signal(signal.SIGCONT)

    def wait_until_recovered(self) -> None:
        time.sleep(0.5)
        # Each asks on a new connection, and so of either worker.
        ready = f"{self.gateway.url}/health/ready"
        wait_for(
            lambda: len(self.gateway.workers()) == 2 and all(servers.answers(ready) for _ in range(4)), 120
        )

    def _without_postgres(self, meanwhile: Callable[[], None], *, crash: bool = False) -> None:
        self.postgres.stop(crash=crash)
        time.sleep(1)
        meanwhile()
        time.sleep(1)
        self.postgres.start()


def _freeze_until_replaced(process: psutil.Process) -> None:
    process.suspend()
    wait_for(lambda: not process.is_running(), 60)


async def drive(
    faults: Faults, tenants: dict[str, servers.Endpoint], prepaid: list[str], requests: int, fault_count: int
) -> Seen:
    seen, stop = Seen(), asyncio.Event()
    timeout = aiohttp.ClientTimeout(total=60)
    async with (
        asyncio.timeout(MOST_SECONDS),
        aiohttp.ClientSession(timeout=timeout, connector=aiohttp.TCPConnector(force_close=True)) as session,
        asyncio.TaskGroup() as tasks,
    ):
        for seed in range(CLIENTS):
            tasks.create_task(Client(session, list(tenants.values()), seen, seed).run(stop))
        tasks.create_task(_keep_topping_up(session, faults.gateway, prepaid, stop))
        for fault in islice(faults.in_turn(), fault_count):
            await _finish(seen, requests // (fault_count + 1))
            print(f"{len(seen.finished):6} finished: {fault.__name__.replace('_', ' ')}", flush=True)
            await asyncio.to_thread(fault)
            await asyncio.to_thread(faults.wait_until_recovered)
        await _finish(seen, max(requests - len(seen.finished), requests // (fault_count + 1)))
        stop.set()
    return seen


async def _finish(seen: Seen, more: int) -> None:
    goal = len(seen.finished) + more
    while len(seen.finished) < goal:  # noqa: ASYNC110
        await asyncio.sleep(0.02)


async def _keep_topping_up(
    session: aiohttp.ClientSession, gateway: servers.Saltgate, tenant_ids: list[str], stop: asyncio.Event
) -> None:
    headers = {"authorization": f"Bearer {gateway.admin_key}"}
    references = map(str, count())
    while not stop.is_set():
        for tenant_id in tenant_ids:
            url, body = f"{gateway.url}/admin/v1/tenants/{tenant_id}/credits", {"amount": TOP_UP}
            with suppress(aiohttp.ClientError):
                (
                    await session.post(url, json=body | {"reference": next(references)}, headers=headers)
                ).close()
        await asyncio.sleep(0.5)


def problems_in(faults: Faults, seen: Seen, prepaid: dict[str, servers.Endpoint]) -> Iterator[str]:
    gateway = faults.gateway
    records = {record["id"]: record for record in gateway.listed("/requests")}
    for request_id, usage in seen.finished.items():
        record = records.get(request_id)
        if record is None or record["status"] != "completed":
            yield f"{request_id} finished, but its record is {record}"
        elif usage != tuple((record | record["tokens"])[name] for name in Usage._fields):
            yield f"{request_id} was told {usage}, but its record is {record}"
    yield from (
        f"one idempotency key ran as {ids}" for ids in seen.ids_by_idempotency_key.values() if len(ids) > 1
    )
    for (_, document), times in seen.writes.items():
        if times > 1:
            yield f"one tenant paid {times} times to write document {document.strip()}"
    for tenant_id, endpoint in prepaid.items():
        balance = Decimal(gateway.admin("GET", f"/tenants/{tenant_id}")["balance"])
        if _lowest_balance(gateway, tenant_id) < Amount():
            yield f"{tenant_id} spent more than its credit"
        if (spendable := _spendable(endpoint)) != max(balance, Decimal()):
            yield f"{tenant_id} has {balance}, but may spend {spendable}"
    for tenant_id in {record["tenant_id"] for record in records.values()}:
        if any(entry["kind"] == "write_off" for entry in gateway.listed(f"/tenants/{tenant_id}/ledger")):
            yield f"something was written off for {tenant_id}"
        if faults.has_closed_the_month:
            yield from _invoice_problems(faults, tenant_id, records.values())
    yield from re.findall(r".*Traceback.*", gateway.log.read_text())[:3]


def _invoice_problems(faults: Faults, tenant_id: str, records: Iterable[dict[str, Any]]) -> Iterator[str]:
    used = sum(
        Decimal(one["cost"])
        for one in records
        if one["tenant_id"] == tenant_id and datetime.fromisoformat(one["created_at"]) < faults.month_end
    )
    invoices = faults.gateway.admin("GET", "/invoices", params={"tenant_id": tenant_id})["data"]
    if (billed := [Decimal(one["usage_cost"]) for one in invoices if one["number"]]) != [used]:
        yield f"{tenant_id} used {used} in the month, but its invoices bill {billed}"


def _lowest_balance(gateway: servers.Saltgate, tenant_id: str) -> Amount:
    """At any time, leaving out an invoice's rounding up, which no request could have known of."""
    listed = list(gateway.listed(f"/tenants/{tenant_id}/ledger"))
    entries = reversed(msgspec.convert(listed, list[LedgerEntry], dec_hook=restore_amount))
    return min(accumulate(one.change for one in entries if one.kind != "rounding" or one.change > Amount()))


def _spendable(tenant: servers.Endpoint) -> Decimal:
    """As a refusal of far too dear a request states it."""
    body = {"model": MODEL, "prompt": "x", "max_tokens": 2000, "n": 64}
    headers = {"authorization": f"Bearer {tenant.key}"}
    refusal = httpx.post(f"{tenant.url}/v1/completions", json=body, headers=headers, trust_env=False)
    return Decimal(*re.findall(r"only (\S+) of", refusal.text))


def run(model: Path, requests: int, fault_count: int) -> list[str]:
    """Returns what is wrong."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres, redis = stack.enter_context(running_postgres()), stack.enter_context(running_redis())
        postgres.configure(wal_keep_size="256MB")  # for a standby that has to catch up
        postgres.run("SELECT pg_reload_conf()")
        standby = stack.enter_context(running_postgres(standby_of=postgres))
        database_url = postgres.new_database().replace("@", f"@127.0.0.1:{standby.port},")
        clock_file, month_end = scratch / "clock", Calendar().month_of(system_clock() + timedelta(days=1)).end
        set_clock(clock_file, month_end - timedelta(seconds=MOST_SECONDS + 300))
        stores = ["--database-url", database_url, "--redis-url", redis.url, "--workers", "2"]
        served = ["--model", str(model), "--served-model-name", MODEL, "--threads", "1"]
        gateway = stack.enter_context(servers.saltgate(scratch, *served, *stores, clock_file=clock_file))
        faults = Faults(gateway, postgres, standby, redis, clock_file, month_end)
        gateway.admin("POST", "/prices", json={"model": MODEL, "per_million": RATES, "min_cache_tokens": 16})
        prepaid = dict(gateway.new_tenant(credit=TOP_UP) for _ in range(2))
        limited = dict(
            [gateway.new_tenant(concurrent_requests=4, requests_per_minute=10**6, monthly_budget="99")]
        )
        tenants = prepaid | limited | dict(gateway.new_tenant() for _ in range(TENANTS - 3))
        time.sleep(1)  # for the other worker to hear of them

        seen = asyncio.run(drive(faults, tenants, list(prepaid), requests, fault_count))
        time.sleep(1)  # for the last top-ups, and the gauges
        wait_for(
            lambda: (
                not any(
                    gateway.metric(f"saltgate_{name}")
                    for name in ("holds", "running_requests", "spooled_records")
                )
            )
        )
        problems = list(problems_in(faults, seen, prepaid))
        books = servers.reconcile(scratch, database_url)
        replayed = re.findall(r'"records":(\d+),"event":"replayed', gateway.log.read_text())

    print(f"Finished: {len(seen.finished)}. Faults: {fault_count}. {books.stdout.strip()}")
    print(f"Leases written: {seen.writes.total()}. Read: {seen.leased_reads}.")
    print(f"Records replayed from dead workers' spools: {sum(map(int, replayed))}. Other endings:")
    for ending, times in seen.other_endings.most_common():
        print(f"{times:8} {ending}")
    return problems + ([books.stdout + books.stderr] if books.returncode else [])


@click.command(help=__doc__)
@click.option("--requests", type=click.IntRange(100, 200_000), default=5_000, show_default=True)
@click.option("--faults", type=click.IntRange(0, 200), default=13, show_default=True)
def main(requests: int, faults: int) -> None:
    from harness.checkpoints import write_checkpoint  # slow to load

    with tempfile.TemporaryDirectory() as folder:
        problems = run(write_checkpoint(Path(folder)), requests, faults)
    print(*problems, f"Problems: {len(problems)}", sep="\n")
    raise SystemExit(bool(problems))


if __name__ == "__main__":
    main()
