"""What one request leaves in the traces, the metrics and the log."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from typing import Any, Literal

import structlog
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from prometheus_client import Counter

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.activity.recorder import ActivityRecorder
from saltgate.billing.activity.status import RunningPhase
from saltgate.billing.metering.schemas import Timings, UsageRecord
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.prices.usage import Usage
from saltgate.engine.sampling_params import SamplingParams
from saltgate.gateway.telemetry import logs, metrics
from saltgate.gateway.telemetry.histogram import BatchHistogram

Operation = Literal["chat", "text_completion", "embeddings", "rerank"]
Phase = Literal["admission", "queue", "prefill", "decode", "settle"]

TRACE_HEADERS = ("traceparent", "tracestate")
REPORT_SECONDS = 0.05

_PROVIDER = "saltgate"
_GEN_AI = ("gen_ai.operation.name", "gen_ai.provider.name", "gen_ai.request.model")
_SAMPLING_ATTRIBUTES = {
    "max_tokens": "max_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "n": "choice.count",
}

_RUNNING_PHASES: dict[Phase, RunningPhase] = {
    "settle": "settling",
    "decode": "generating",
    "prefill": "reading_prompt",
}

_propagator = TraceContextTextMapPropagator()
_log = structlog.get_logger()


class Observer:
    """Reports finished requests in batches, so that no reply waits for its metrics, spans and log line."""

    def __init__(self, tracer: trace.Tracer | None, tally: ActivityRecorder) -> None:
        self.tracer = tracer
        self.tally = tally
        self._reports: list[Callable[[], None]] = []
        self._used: defaultdict[tuple[str, str, str], list[UsageRecord]] = defaultdict(list)
        self._seconds: defaultdict[tuple[BatchHistogram, tuple[str, ...]], list[float]] = defaultdict(list)

    def defer(self, report: Callable[[], None]) -> None:
        if not self._reports:
            asyncio.get_running_loop().call_later(REPORT_SECONDS, self.flush)
        self._reports.append(report)

    def flush(self) -> None:
        reports, self._reports = self._reports, []
        with logs.written_together():
            for report in reports:
                report()
        # Each series is written once for all the records of a batch.
        while self._used:
            labels, records = self._used.popitem()
            _count(*labels, records)
        while self._seconds:
            (histogram, more_labels), seconds = self._seconds.popitem()
            with suppress(OSError):  # no room for a new series
                _series(histogram, *more_labels).observe_all(seconds)

    def note(self, record: UsageRecord, labels: tuple[str, ...], seconds: float, error: str | None) -> None:
        """Adds a request to the counters and histograms of the batch that is being reported."""
        self.tally.note_record(record)
        self._used[record.tenant_id, record.model, record.status].append(record)
        self._seconds[metrics.request_duration, (*labels, error or "")].append(seconds)
        if (timings := record.timings) and not error:
            if timings.first_token_ms is not None:
                self._seconds[metrics.time_to_first_token, labels].append(timings.first_token_ms / 1000)
            if timings.per_token_ms is not None:
                self._seconds[metrics.time_per_output_token, labels].append(timings.per_token_ms / 1000)


def _count(tenant: str, model: str, status: str, records: list[UsageRecord]) -> None:
    _add(len(records), metrics.requests, model, status)
    _add(len(records), metrics.tenant_requests, tenant, model, status)
    if drafted := sum(record.speculation.drafted for record in records):
        _add(drafted, metrics.drafted_tokens, model)
        _add(sum(record.speculation.accepted for record in records), metrics.accepted_tokens, model)
    for (token_class, _), count in Usage.of(sum((record.tokens for record in records), Tokens())).items():
        if count:
            _add(count, metrics.tokens, model, token_class)
            _add(count, metrics.tenant_tokens, tenant, model, token_class)


def _add(count: int, counter: Counter, *labels: str) -> None:
    with suppress(OSError):  # no room for a new series
        _series(counter, *labels).inc(count)


class Observation:
    """Notes the times of one request's phases, which become spans when it ends."""

    def __init__(
        self, observer: Observer, operation: Operation, model: str, trace_headers: Mapping[str, str]
    ) -> None:
        self._observer = observer
        self._labels = (operation, _PROVIDER, model)
        self._began: dict[Phase, int] = {"admission": time.time_ns()}
        self._is_prefill_timed = False
        parent = _propagator.extract(trace_headers) if trace_headers else None
        self._span = trace.get_current_span(parent) if parent else trace.INVALID_SPAN
        if observer.tracer:
            attributes = dict(zip(_GEN_AI, self._labels, strict=True))
            self._span = observer.tracer.start_span(
                f"{operation} {model}",
                parent,
                trace.SpanKind.SERVER,
                attributes,
                start_time=self._began["admission"],
            )

    def describe(self, caller: Caller, sampling: SamplingParams) -> None:
        if self._span.is_recording():
            self._span.set_attributes(
                {"saltgate.tenant.id": caller.tenant.id, "saltgate.key.id": caller.key.id}
            )
            for field, name in _SAMPLING_ATTRIBUTES.items():
                if (value := getattr(sampling, field)) is not None:
                    self._span.set_attribute(f"gen_ai.request.{name}", value)

    def headers_to_pass_on(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        if self._span.get_span_context().is_valid:
            _propagator.inject(headers, trace.set_span_in_context(self._span))
        return headers

    def begin(self, phase: Phase) -> None:
        if phase not in self._began:
            self._began[phase] = time.time_ns()

    def begin_prefill(self, seconds_ago: float | None) -> None:
        """A model says that it has begun only after its first step. Some do not say how long that took."""
        if "prefill" not in self._began:
            began = time.time_ns() - int((seconds_ago or 0) * 1e9)
            self._began["prefill"] = max(began, *self._began.values())
            self._is_prefill_timed = seconds_ago is not None

    def begin_again(self) -> None:
        """Forgets the phases at a member that failed. Their time counts as time in the queue."""
        self._began.pop("prefill", None)
        self._began.pop("decode", None)
        self._is_prefill_timed = False

    @property
    def running_phase(self) -> RunningPhase:
        return next((name for phase, name in _RUNNING_PHASES.items() if phase in self._began), "waiting")

    @property
    def elapsed_ms(self) -> float:
        return (time.time_ns() - self._began["admission"]) // 1000 / 1000

    def timings(self, longest: int) -> Timings:
        """The times of a request that is settling. `longest` is the tokens in its longest choice."""
        arrived = self._began["admission"]
        since = {phase: (moment - arrived) // 1000 / 1000 for phase, moment in self._began.items()}
        total, first_token = since["settle"], since.get("decode")
        per_token = round((total - first_token) / (longest - 1), 3) if first_token and longest > 1 else None
        prompt = round((first_token or total) - since["prefill"], 3) if self._is_prefill_timed else None
        return Timings(total, since.get("prefill"), first_token, per_token, prompt)

    def end_unrecorded(self, error_code: str | None) -> None:
        """Ends a request that leaves no record: it was refused, or answered from its receipt."""
        self._end_span(time.time_ns(), error_code)

    def end(self, record: UsageRecord, error_code: str | None, finish_reasons: list[str]) -> None:
        self._observer.defer(partial(self._report, time.time_ns(), record, error_code, finish_reasons))

    def _report(
        self, now: int, record: UsageRecord, error_code: str | None, finish_reasons: list[str]
    ) -> None:
        self._observer.note(record, self._labels, (now - self._began["admission"]) / 1e9, error_code)
        if self._span.is_recording():
            self._span.set_attributes(
                _attributes(record) | {"gen_ai.response.finish_reasons": finish_reasons}
            )
            self._end_span(now, error_code)
        context = self._span.get_span_context()
        _log.info(
            "request",
            id=record.id,
            tenant=record.tenant_id,
            key=record.key_id,
            model=record.model,
            status=record.status,
            uncached=record.tokens.uncached,
            cache_read=record.tokens.cache_read,
            cache_write=sum(record.tokens.cache_write.values()),
            output=record.tokens.output,
            cost=str(record.cost),
            currency=record.currency,
            **({"trace_id": trace.format_trace_id(context.trace_id)} if context.is_valid else {}),
        )

    def _end_span(self, now: int, error_code: str | None) -> None:
        if not (self._observer.tracer and self._span.is_recording()):
            return
        parent = trace.set_span_in_context(self._span)
        for phase, (start, end) in zip(self._began, pairwise((*self._began.values(), now)), strict=True):
            self._observer.tracer.start_span(phase, parent, start_time=start).end(end)
        if error_code:
            # The code alone: a message may quote the request.
            self._span.set_attribute("error.type", error_code)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end(now)


@cache
def _series(metric: Counter | BatchHistogram, *labels: str) -> Any:
    return metric.labels(*labels)


def _attributes(record: UsageRecord) -> dict[str, str | int]:
    return {
        "gen_ai.response.id": record.id,
        "gen_ai.response.model": record.model,
        "gen_ai.usage.input_tokens": record.tokens.prompt,
        "gen_ai.usage.cache_read.input_tokens": record.tokens.cache_read,
        "gen_ai.usage.cache_write.input_tokens": sum(record.tokens.cache_write.values()),
        "gen_ai.usage.output_tokens": record.tokens.output,
        "saltgate.cost": str(record.cost),
        "saltgate.currency": record.currency,
    }
