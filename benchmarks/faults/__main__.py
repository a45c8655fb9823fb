"""Two workers on PostgreSQL and Redis, under traffic and faults.

Exits 1 if the bill is not exact, or a tenant got an error from a fault of another shard. Ctrl-C or
--minutes end it early, with the same checks and figures: it then exits 3 if it found nothing.
"""

import os
import signal
import statistics
import tempfile
import time
from pathlib import Path
from threading import Event

import click

from benchmarks.faults.checks import found_in, verdict
from benchmarks.faults.installation import running_installation
from benchmarks.faults.run import Plan, Run
from benchmarks.faults.topologies import TOPOLOGIES
from benchmarks.faults.traffic import Load

_MOST_ENGINE_REQUESTS = 4000
_LARGEST_ENGINE_SHARE = 0.2
_STOPPED_EARLY = 3
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


@click.command(help=__doc__)
@click.option("--redis", type=click.Choice(list(TOPOLOGIES)), default="cluster", show_default=True)
@click.option(
    "--requests", type=click.IntRange(100, 10_000_000), default=20_000, show_default=True, help="That finish."
)
@click.option("--faults", type=click.IntRange(0, 1000), default=26, show_default=True)
@click.option(
    "--minutes", type=click.FloatRange(0, 600), default=25, show_default=True, help="Of traffic, at most."
)
@click.option("--clients", type=click.IntRange(6, 600), default=240, show_default=True)
def main(redis: str, requests: int, faults: int, minutes: float, clients: int) -> None:
    load = Load(clients, min(_MOST_ENGINE_REQUESTS / requests, _LARGEST_ENGINE_SHARE))
    told_to_stop = _keep_signals_from_the_servers()
    from harness.checkpoints import write_checkpoint  # slow to load

    with (
        tempfile.TemporaryDirectory() as folder,
        running_installation(write_checkpoint(Path(folder)), redis) as site,
    ):
        (run := Run(site, Plan(requests, faults, load, minutes * 60), told_to_stop)).drive()
        _print_figures(run)
        began = time.monotonic()
        problems, books = verdict(site, run.seen)
    print(f"The checks took {time.monotonic() - began:.0f} s. {books}")
    print(
        *problems, f"Problems: {len(problems)}{'' if run.is_complete else ', but it stopped early'}", sep="\n"
    )
    raise SystemExit(1 if problems else 0 if run.is_complete else _STOPPED_EARLY)


def _keep_signals_from_the_servers() -> Event:
    """Go on in a session of its own, because a terminal's Ctrl-C would also stop all that the run starts."""
    told_to_stop = Event()
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: told_to_stop.set())
    if not (child := os.fork()):
        os.setsid()
        return told_to_stop
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: os.kill(child, signal.SIGINT))
    raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _print_figures(run: Run) -> None:
    seen, replayed = run.seen, found_in(run.site.gateway.log, rb'"records":(\d+),"event":"replayed')
    print(
        f"\nIn {run.seconds:.0f} s, {seen.sent:,} requests were sent and {seen.finished:,} finished. Others:"
    )
    for ending, times in seen.other_endings.most_common():
        print(f"{times:9,} {ending}")
    print(f"Faults: {run.fault_count}. By kind, the median and longest gap in a shard's replies, in seconds:")
    for kind, gaps in run.gaps.items():
        print(f"{len(gaps):9} {statistics.median(gaps):5.1f} {max(gaps):5.1f}  {kind}")
    print(f"Leases written: {seen.writes.total():,}. Read: {seen.leased_reads:,}.")
    print(f"Records replayed from dead workers' spools: {sum(map(int, replayed)):,}.", flush=True)


if __name__ == "__main__":
    main()
