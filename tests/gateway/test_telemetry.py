"""Traces, metrics and logs of a server with two workers."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from harness.programs import wait_for
from tests.support.server import MODEL, bearer, serve_tiny

PARENT_ID = "b" * 16


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/v1/traces":
            self.server.bodies.append(body)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def collector():
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def server(collector, postgres, redis_url, tiny_model, tmp_path_factory):
    stores = ["--database-url", postgres.new_database(), "--redis-url", redis_url, "--workers", 2]
    tracing = ["--otlp-endpoint", f"http://127.0.0.1:{collector.server_port}"]
    folder, quickly = tmp_path_factory.mktemp("telemetry"), {"OTEL_BSP_SCHEDULE_DELAY": "50"}
    with serve_tiny(folder, tiny_model, *stores, *tracing, env=quickly) as server:
        server.http.headers["connection"] = "close"  # so that requests go to either worker
        yield server


def known_to_both(server, **fields):
    tenant = server.new_tenant(**fields)
    wait_for(lambda: all(tenant.id in tenant.get("/account/prices").text for _ in range(20)))
    return tenant


def spans_of(collector, trace_id):
    resources = [
        one for body in collector.bodies for one in ExportTraceServiceRequest.FromString(body).resource_spans
    ]
    spans = [span for one in resources for scope in one.scope_spans for span in scope.spans]
    return {span.name: span for span in spans if span.trace_id.hex() == trace_id}


def attributes(span):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes}


def traced(trace_id, flags="01"):
    return {"traceparent": f"00-{trace_id}-{PARENT_ID}-{flags}"}


def test_the_workers_share_one_engine(server):
    assert (len(server.children("spawn_main")), len(server.children("saltgate.engine.process"))) == (2, 1)


def test_one_trace_runs_through_every_phase_under_the_callers_span(server, collector):
    tenant, trace_id = known_to_both(server), "1" * 32
    messages = [{"role": "user", "content": "x" * 30}]
    tenant.chat(traced("2" * 32, flags="00"), messages=messages)
    reply = tenant.chat(traced(trace_id), messages=messages, ignore_eos=True, temperature=0.5).json()
    wait_for(lambda: len(spans_of(collector, trace_id)) >= 6)
    root = spans_of(collector, trace_id)[f"chat {MODEL}"]
    phases = [
        spans_of(collector, trace_id)[name] for name in ("admission", "queue", "prefill", "decode", "settle")
    ]
    assert (root.parent_span_id.hex(), {phase.parent_span_id for phase in phases}) == (
        PARENT_ID,
        {root.span_id},
    )
    starts, ends = [one.start_time_unix_nano for one in phases], [one.end_time_unix_nano for one in phases]
    assert (
        [*starts, root.end_time_unix_nano] == [root.start_time_unix_nano, *ends] == sorted([starts[0], *ends])
    )
    assert (
        attributes(root).items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "saltgate",
            "gen_ai.request.model": MODEL,
            "gen_ai.request.temperature": 0.5,
            "gen_ai.response.id": reply["id"],
            "gen_ai.usage.input_tokens": 49,
            "gen_ai.usage.cache_read.input_tokens": 48,
            "gen_ai.usage.output_tokens": 4,
            "saltgate.cost": reply["saltgate"]["cost"],
        }.items()
    )
    assert spans_of(collector, "2" * 32) == {}
    logged = wait_for(
        lambda: [line["id"] for line in server.logged("request") if line["trace_id"] == trace_id]
    )
    assert logged == [reply["id"]]


def test_a_refusal_is_traced_and_a_bad_traceparent_ignored(server, collector):
    tenant = known_to_both(server, billing="prepaid")
    assert (
        tenant.complete({"traceparent": "nonsense"}).status_code
        == tenant.complete(traced("3" * 32)).status_code
        == 402
    )
    root = wait_for(lambda: spans_of(collector, "3" * 32).get(f"text_completion {MODEL}"))
    assert (attributes(root)["error.type"], len(spans_of(collector, "3" * 32))) == ("insufficient_credit", 2)


def test_metrics_add_up_over_workers_outlive_one_and_name_tenants_only_to_the_operator(server):
    tenant, before = known_to_both(server), server.metrics()
    with ThreadPoolExecutor(8) as pool:
        assert {
            one.status_code for one in pool.map(lambda _: tenant.complete(ignore_eos=True), range(40))
        } == {200}
    grown = {
        ("saltgate_requests_total", MODEL, "completed"): 40,
        ("saltgate_tokens_total", "output", MODEL): 160,
        ("gen_ai_server_request_duration_seconds_count", "", "text_completion", "saltgate", MODEL): 40,
        ("gen_ai_server_time_to_first_token_seconds_count", "text_completion", "saltgate", MODEL): 40,
        ("gen_ai_server_time_per_output_token_seconds_count", "text_completion", "saltgate", MODEL): 40,
    }

    def growth(now):
        return {name: now.get(name, 0) - before.get(name, 0) for name in grown}

    wait_for(lambda: growth(server.metrics()) == grown)  # the worker that is not asked may report later
    for killed in (False, True):
        if killed:
            (worker := server.children("spawn_main")[0]).kill()
            wait_for(lambda worker=worker: not worker.is_running())
        for now in (server.metrics() for _ in range(4)):
            assert growth(now) == grown
            assert tenant.id not in str(now)
    assert server.metrics(server.admin_key)["saltgate_tenant_tokens_total", "output", MODEL, tenant.id] == 160
    assert server.http.get("/metrics", headers=bearer(tenant.secret)).status_code == 401


def test_the_log_is_json_and_nothing_holds_a_prompt_a_reply_or_a_secret(server, collector):
    tenant = known_to_both(server)
    secret = {
        "prompt": "PRIVATE",
        "cache_salt": "PRIVATE",
        "stop": "PRIVATE",
        "logit_bias": {90: 100},
        "max_tokens": 20,
    }
    tenant.complete(model="PRIVATE")
    tenant.complete(prompt="PRIVATE" * 999)
    reply = tenant.complete(
        traced("4" * 32) | {"idempotency-key": "PRIVATE", "tracestate": "PRIVATE"}, **secret
    ).json()
    assert reply["choices"][0]["text"] == "Z" * 20
    wait_for(lambda: spans_of(collector, "4" * 32))
    _, log = server.output.split("the same database settings as this server.\n")  # the announcements end so
    log = log.splitlines()
    assert all(json.loads(line)["level"] for line in log if line)
    everything = f"{log} {collector.bodies} {server.metrics(server.admin_key)}"
    assert [
        word for word in ("PRIVATE", "Z" * 20, tenant.secret, server.admin_key) if word in everything
    ] == []
