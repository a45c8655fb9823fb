"""Prometheus metrics. Each worker writes to files in one folder, and a scrape of any worker adds them up."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Metric,
    generate_latest,
    multiprocess,
)

from saltgate.gateway.telemetry.histogram import BatchHistogram

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # read when the library is imported
CONTENT_TYPE = "text/plain; version=0.0.4"

_BY_TENANT = "saltgate_tenant_"
_GEN_AI = ("gen_ai_operation_name", "gen_ai_provider_name", "gen_ai_request_model")

_registry = CollectorRegistry()


def _histogram(name: str, what: str, buckets: Iterable[float], *more: str) -> BatchHistogram:
    return BatchHistogram(name, what, (*_GEN_AI, *more), registry=_registry, buckets=tuple(buckets))


def _counter(name: str, what: str, *labels: str) -> Counter:
    return Counter(name, what, labels, registry=_registry)


def _gauge(name: str, what: str) -> Gauge:
    return Gauge(name, what, registry=_registry, multiprocess_mode="livesum")


request_duration = _histogram(
    "gen_ai_server_request_duration_seconds",
    "From a request's arrival until it is settled.",
    (0.01 * 2**power for power in range(16)),
    "error_type",
)
time_to_first_token = _histogram(
    "gen_ai_server_time_to_first_token_seconds",
    "From a request's arrival until its first token.",
    (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
)
time_per_output_token = _histogram(
    "gen_ai_server_time_per_output_token_seconds",
    "For each request, the mean time for a token after the first.",
    (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5),
)
requests = _counter("saltgate_requests", "Requests that left a record.", "model", "status")
tokens = _counter("saltgate_tokens", "Tokens that were billed.", "model", "class")
drafted_tokens = _counter("saltgate_drafted_tokens", "Tokens that were guessed ahead and checked.", "model")
accepted_tokens = _counter("saltgate_accepted_tokens", "Drafted tokens that were right.", "model")
errors = _counter("saltgate_errors", "Error responses, refusals among them.", "status", "code")
tenant_requests = _counter(
    f"{_BY_TENANT}requests", "Requests that left a record.", "tenant", "model", "status"
)
tenant_tokens = _counter(f"{_BY_TENANT}tokens", "Tokens that were billed.", "tenant", "model", "class")
lost_tokens = _counter(
    "saltgate_cache_lost_tokens", "Leased tokens that were billed as reads and computed again.", "model"
)
running_requests = _gauge("saltgate_running_requests", "Requests that are admitted and not settled.")
holds = _gauge("saltgate_holds", "Holds in the admission store.")
closed_shards = Gauge(
    "saltgate_closed_shards",
    "Shards of the admission store that admit nothing, at the worker with the most.",
    registry=_registry,
    multiprocess_mode="livemax",
)
spooled_records = _gauge("saltgate_spooled_records", "Records that wait in a spool for the database.")
model_ready = Gauge(
    "saltgate_model_ready",
    "1 while every worker can reach the model, and otherwise 0.",
    ("model",),
    registry=_registry,
    multiprocess_mode="livemin",
)
member_up = Gauge(
    "saltgate_member_up",
    "0 while any worker finds a member of a model down or has ejected it, and otherwise 1.",
    ("model", "member"),
    registry=_registry,
    multiprocess_mode="livemin",
)
retries = _counter("saltgate_retries", "Requests begun again after a member failed them.", "model", "member")
impossible_counts = _counter(
    "saltgate_impossible_counts", "Upstreams' token counts that were too large to bill.", "model", "member"
)
replicas = Gauge(
    "saltgate_replicas",
    "Replicas on Ray, as this gateway sees them.",
    ("model", "role", "state"),
    registry=_registry,
    multiprocess_mode="livemax",
)
replica_requests = _counter("saltgate_replica_requests", "Prompts sent to a replica.", "model", "replica")
replica_retries = _counter("saltgate_replica_retries", "Prompts begun again as their replica died.", "model")
transfers = _counter(
    "saltgate_transfers", "Prefixes that one replica was to get from another.", "model", "outcome"
)
_offloaded_reads = Gauge(
    "saltgate_offloaded_read_bytes",
    "Offloaded weights that one of an engine's devices has read since the engine started.",
    ("model", "replica"),
    registry=_registry,
    multiprocess_mode="livemax",
)
remembered_bytes = _gauge("saltgate_remembered_prompt_bytes", "What the workers remember of recent prompts.")
tasks = _gauge("saltgate_tasks", "Tasks on the workers' event loops.")


def count(counter: Counter, *labels: object, by: int = 1) -> None:
    with suppress(OSError):  # no room for a new series
        counter.labels(*labels).inc(by)


def note_offloaded_reads(model: str, replica: object, size: int) -> None:
    """Only an engine that offloads has a series."""
    with suppress(OSError):  # no room for a new series
        if size:
            _offloaded_reads.labels(model, replica).set(size)


class Scrape:
    def __init__(self, *, with_tenants: bool) -> None:
        self._with_tenants = with_tenants

    def collect(self) -> Iterator[Metric]:
        families = (
            _of_all_workers(Path(folder))
            if (folder := os.environ.get(FOLDER_VARIABLE))
            else _registry.collect()
        )
        return (one for one in families if self._with_tenants or not one.name.startswith(_BY_TENANT))


def scrape(*, with_tenants: bool) -> bytes:
    return generate_latest(Scrape(with_tenants=with_tenants))


def _of_all_workers(folder: Path) -> Iterable[Metric]:
    # A dead worker's counters go on counting toward the totals, but its gauges do not.
    for gauges in folder.glob("gauge_live*.db"):
        if not psutil.pid_exists(int(gauges.stem.rpartition("_")[2])):
            gauges.unlink(missing_ok=True)
    families: Iterable[Metric] = multiprocess.MultiProcessCollector(None, folder).collect()  # type: ignore[no-untyped-call]
    return families
