"""Two workers under load, while members fail and models change. Exits 1 if a tenant could tell."""

import asyncio
import json
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from pathlib import Path
from typing import Any

import click

from benchmarks import servers
from benchmarks.http_load import offer_to
from benchmarks.members import Member, MockMember, llama_member
from benchmarks.open_load import Outcome, arrivals, percentile
from benchmarks.timed_replies import chat, new_session
from harness.programs import wait_for
from saltgate.billing.core.clock import system_clock

POOLED, SPARE, QUIET, ADDED = "pooled", "spare", "quiet", "added"
PER_SECOND = {POOLED: 12, QUIET: 6, ADDED: 3}
CALM_SECONDS, FAULT_SECONDS, PATIENCE_SECONDS = 6, 5, 60
QUIET_TARGET = 1.25
"""The quiet model's p99, over its p99 before the first fault."""

Alert = tuple[str, str, str | None]  # its type, its model and its member


class Load:
    """One tenant's requests for each model, from when they are begun until the end."""

    def __init__(self, gateway: servers.Saltgate) -> None:
        self.tenant_id, self._tenant = gateway.new_tenant()
        self._threads, self._is_over = ThreadPoolExecutor(len(PER_SECOND)), threading.Event()
        self._running: dict[str, Future[list[Outcome]]] = {}
        time.sleep(1)  # for the other worker to hear of it

    def begin(self, model: str) -> None:
        load = takewhile(lambda _: not self._is_over.is_set(), arrivals(model, PER_SECOND[model]))
        self._running[model] = self._threads.submit(asyncio.run, offer_to(self._tenant, load))

    def end(self) -> dict[str, list[Outcome]]:
        self._is_over.set()
        return {model: running.result() for model, running in self._running.items()}


@dataclass
class Trial:
    """The faults and the changes. Each step waits for what must follow from it, and notes what did not."""

    gateway: servers.Saltgate
    load: Load
    alerts: list[Alert]
    problems: list[str] = field(default_factory=list)

    def fail_members(self, first: Member, second: Member) -> None:
        with self._step("kill a member"):
            self._outage(first, first.killed())
        with self._step("freeze a member"):
            self._outage(second, second.frozen())
        with self._step("slow a member"):
            with first.slowed():
                time.sleep(FAULT_SECONDS)
            self._expect_reply(model=POOLED, member=first.name)
        with self._step("kill every member"):
            with first.killed(), second.killed():
                self._expect_reply(model=SPARE)
                self._expect_alert("model.down")
            self._expect_alert("model.up")

    def change_models(self, kept: Member, new: Member, weights: list[Path]) -> None:
        _, other_tenant = self.gateway.new_tenant()
        with self._step("swap a member"):
            self._change(POOLED, upstreams=[kept.upstream, new.upstream])
            self._expect_reply(model=POOLED, member=new.name)
        with self._step("add a model with an engine"):
            self.gateway.add_model(ADDED, source=str(weights[0]), settings={"threads": 1})
            self.load.begin(ADDED)
            self._expect_reply(model=ADDED)
        with self._step("swap its weights"):
            before = asyncio.run(_greedy_reply(other_tenant))
            self._change(ADDED, source=str(weights[1]))
            self._expect(
                "a reply from the new weights", lambda: asyncio.run(_greedy_reply(other_tenant)) != before
            )
        with self._step("retire it"):
            self._change(
                ADDED, retires_at=(system_clock() + timedelta(seconds=2)).isoformat(), successor=POOLED
            )
            self._expect_reply(model=POOLED, requested_model=ADDED)
            time.sleep(2)

    @contextmanager
    def _step(self, name: str) -> Iterator[None]:
        self.alerts.clear()
        began = time.monotonic()
        yield
        print(f"{time.monotonic() - began:5.1f} s  {name}", flush=True)

    def _outage(self, member: Member, fault: AbstractContextManager[None]) -> None:
        with fault:
            time.sleep(FAULT_SECONDS)
            self._expect_alert("member.down", member.name)
        self._expect_reply(model=POOLED, member=member.name)
        self._expect_alert("member.up", member.name)

    def _expect_alert(self, kind: str, member: str | None = None) -> None:
        self._expect(
            f"the alert {kind} about {member or POOLED}", lambda: (kind, POOLED, member) in self.alerts
        )

    def _expect_reply(self, **fields: str) -> None:
        """Waits for a new request to complete, with these `fields` in its record or its trace."""
        since, wanted = self._newest_records()[0]["id"], fields | {"status": "completed"}

        def has_come() -> bool:
            new = (one | (one["trace"] or {}) for one in self._newest_records() if one["id"] > since)
            return any(wanted.items() <= one.items() for one in new)

        self._expect(f"a reply with {fields}", has_come)

    def _expect(self, what: str, has_come: Callable[[], bool]) -> None:
        try:
            wait_for(has_come, PATIENCE_SECONDS)
        except AssertionError:
            self.problems.append(f"{what} did not come within {PATIENCE_SECONDS} s")

    def _newest_records(self) -> list[dict[str, Any]]:
        return list(self.gateway.admin("GET", "/requests", params={"limit": 20})["data"])

    def _change(self, model: str, **change: object) -> None:
        self.gateway.admin("PATCH", f"/models/{model}", json=change)


async def _greedy_reply(tenant: servers.Endpoint) -> str:
    body = {"model": ADDED, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16}
    async with new_session() as session:
        return (await chat(session, tenant, **body, ignore_eos=True)).text


@contextmanager
def receiving_alerts() -> Iterator[tuple[str, list[Alert]]]:
    """A webhook's URL, and the alerts that have come to it."""
    alerts: list[Alert] = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            alert = json.loads(self.rfile.read(int(self.headers["content-length"])))
            alerts.append((alert["type"], alert["data"].get("model"), alert["data"].get("member")))
            self.send_response_only(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", alerts
        server.shutdown()


def failures_in(outcomes: dict[str, list[Outcome]]) -> Iterator[str]:
    """Only a stream that had begun may fail, and only on the model whose members do."""
    for model, own in outcomes.items():
        for one in own:
            if one.error and not (one.has_begun and model == POOLED):
                yield f"a request for {model} at {one.at:.1f} s failed after {one.seconds:.1f} s: {one.error}"
    calm = percentile((one for one in outcomes[QUIET] if one.at < CALM_SECONDS), 99)
    print(f"The p99 of {QUIET} before the first fault: {calm:.3f} s")
    if (p99 := percentile(outcomes[QUIET], 99)) > QUIET_TARGET * calm:
        yield f"the p99 of {QUIET} was {p99 / calm:.2f} times that before the first fault"


def wrong_bills_in(records: list[dict[str, Any]], outcomes: list[Outcome]) -> Iterator[str]:
    """The tenant pays once for each reply that it got whole, however many attempts it took, and no more."""
    finished = {one.reply_id for one in outcomes if not one.error}
    billed = {one["id"] for one in records if Decimal(one["cost"])}
    yield from (f"{one} finished, but was not billed" for one in finished - billed)
    yield from (f"{one} was billed, but did not finish" for one in billed - finished)


def run(members: list[Member], weights: list[Path]) -> list[str]:
    """Returns what is wrong."""
    with ExitStack() as stack:
        first, second, third, spare, quiet = (
            stack.enter_context(one) for one in (*members, *map(MockMember, ("third", SPARE, QUIET)))
        )
        webhook, alerts = stack.enter_context(receiving_alerts())
        gateway = stack.enter_context(servers.two_workers(*spare.flags, *quiet.flags, "--alert-url", webhook))
        gateway.add_model(POOLED, upstreams=[first.upstream, second.upstream], fallbacks=[SPARE])
        trial = Trial(gateway, load := Load(gateway), alerts)
        try:
            load.begin(POOLED)
            load.begin(QUIET)
            time.sleep(CALM_SECONDS)
            trial.fail_members(first, second)
            trial.change_models(second, third, weights)
        finally:
            outcomes = load.end()
        records = [one for one in gateway.listed("/requests") if one["tenant_id"] == load.tenant_id]
        for model, own in outcomes.items():
            _report(model, own)
        retried = sum(len((one["trace"] or {}).get("attempts", ())) > 1 for one in records)
        print(f"Records: {len(records)}. With more than one attempt: {retried}.")
        return [
            *trial.problems,
            *failures_in(outcomes),
            *wrong_bills_in(records, [one for own in outcomes.values() for one in own]),
            *re.findall(r".*Traceback.*", gateway.log.read_text())[:3],
        ]


def _report(model: str, outcomes: list[Outcome]) -> None:
    failed = [one.has_begun for one in outcomes if one.error]
    print(
        f"{model:7} {len(outcomes):5} requests  failed {failed.count(False)}, "
        f"and {failed.count(True)} in mid-stream  "
        f"p50 {percentile(outcomes, 50):.3f} s  p99 {percentile(outcomes, 99):.3f} s"
    )


@click.command(help=__doc__)
@click.option(
    "--llama-server", is_flag=True, help="The members that fail are llama.cpp, with a tiny random model."
)
def main(llama_server: bool) -> None:
    from harness.checkpoints import write_checkpoint  # slow to load
    from harness.gguf_files import write_gguf

    with tempfile.TemporaryDirectory() as folder:
        weights = [
            write_checkpoint(Path(folder, f"{layers}-layers"), num_hidden_layers=layers) for layers in (2, 3)
        ]
        gguf = write_gguf(weights[0], Path(folder, "model.gguf"), is_random=True) if llama_server else None
        members = [llama_member(name, gguf) if gguf else MockMember(name) for name in ("first", "second")]
        problems = run(members, weights)
    print(*problems, f"Problems: {len(problems)}", sep="\n")
    raise SystemExit(bool(problems))


if __name__ == "__main__":
    main()
