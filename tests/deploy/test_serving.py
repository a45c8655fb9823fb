"""A real server, with what Compose and the chart give it, but with its stores and its port on loopback."""

import re
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from harness.programs import free_port, wait_for
from saltgate.billing.core.clock import system_clock
from tests.support.deployment import COMPOSE, dashboard_queries, output_of
from tests.support.server import MODEL, SALTGATE, Server, serve_tiny
from tests.support.stripe_server import KEY, WEBHOOK_SECRET, running_stripe

# These have no series without Ray, a lost block or a draft.
_RARE = re.compile("replica|transfers|lost|drafted")


@pytest.fixture
def stores(postgres, redis_url):
    return {"SALTGATE_DATABASE_URL": postgres.new_database(), "SALTGATE_REDIS_URL": redis_url}


@pytest.fixture
def stripe_settings():
    """With these, the route for Stripe's events exists."""
    with running_stripe(system_clock) as stripe:
        values = {"URL": stripe.url, "KEY": KEY, "WEBHOOK_SECRET": WEBHOOK_SECRET}
        yield {f"SALTGATE_STRIPE_{name}": value for name, value in values.items()}


@contextmanager
def running_prometheus(program, port, folder):
    """Yields a function from a dashboard's query to its result."""
    config = yaml.safe_load((COMPOSE / "prometheus.yaml").read_text())
    config["global"]["scrape_interval"] = "1s"
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{port}"]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    with (
        subprocess.Popen([program, f"--web.listen-address={address}"], cwd=folder) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):

        def is_ready():
            with suppress(httpx.TransportError):
                return http.get("/-/ready").is_success

        def ask(query):
            query = query.replace("$model", MODEL).replace("$__rate_interval", "5m")
            answer = http.get("/api/v1/query", params={"query": query}).json()
            assert answer["status"] == "success", (query, answer)
            return [float(one["value"][1]) for one in answer["data"]["result"]]

        try:
            wait_for(is_ready)
            yield ask
        finally:
            process.kill()


def test_composes_gateway_is_healthy_and_fills_the_dashboard(compose, program, stores, tiny_model, tmp_path):
    gateway, prometheus = compose()["saltgate"], program("prometheus")
    env = {name: value for name, value in gateway["environment"].items() if value} | stores
    del env["SALTGATE_OTLP_ENDPOINT"]  # no collector runs here
    env["SALTGATE_METRICS_PORT"] = str(free_port())
    options = {"env": env, "admin_key": env["SALTGATE_ADMIN_KEY"]}
    with (
        serve_tiny(tmp_path, tiny_model, "--config", COMPOSE / "saltgate.toml", **options) as server,
        running_prometheus(prometheus, env["SALTGATE_METRICS_PORT"], tmp_path) as ask,
    ):
        *_, check = gateway["healthcheck"]["test"]
        check = check.replace("http://127.0.0.1:8000", server.url)
        output_of(SALTGATE.with_name("python"), "-c", check, env={})
        tenant = server.new_tenant(price={"implicit_ttl": "5m"})

        def empty_after_traffic():
            tenant.complete(prompt=list(range(10, 74)), ignore_eos=True)
            tenant.complete(model="no-such-model")
            empty = [query for query in dashboard_queries() if not any(value >= 0 for value in ask(query))]
            return [query for query in empty if not _RARE.search(query)]

        with suppress(AssertionError):  # the next line says which
            wait_for(lambda: not empty_after_traffic(), 60)
        assert empty_after_traffic() == []


def test_the_charts_gateway_answers_its_probes_and_its_ingress(
    render, stores, tiny_model, stripe_settings, tmp_path
):
    settings = {"threads": 1, "models": {MODEL: {"model": str(tiny_model), "kv_cache_tokens": 4096}}}
    objects = render(settings=settings, ingress={"host": "llm.example.com"})
    (tmp_path / "saltgate.toml").write_text(objects["Secret"]["stringData"]["saltgate.toml"])
    pod = objects["StatefulSet"]["spec"]["template"]
    [container] = pod["spec"]["containers"]
    secret = stores | {"SALTGATE_ADMIN_KEY": "a" * 48}
    assert {one["valueFrom"]["secretKeyRef"]["key"] for one in container["env"]} == secret.keys()

    annotations, port = pod["metadata"]["annotations"], free_port()
    assert container["args"] == ["serve", f"--metrics-port={annotations['prometheus.io/port']}"]

    with Server(tmp_path, "--metrics-port", port, env=secret | stripe_settings, admin_key="a" * 48) as server:
        paths = [
            container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")
        ]
        paths.append(f"http://127.0.0.1:{port}{annotations['prometheus.io/path']}")
        assert {server.http.get(path).status_code for path in paths} == {200}
        assert server.new_tenant().chat().status_code == 200

        public = tuple(one["path"] for one in objects["Ingress"]["spec"]["rules"][0]["http"]["paths"])
        routes = [*server.http.get("/openapi.json").json()["paths"]]
        assert {one.split("/")[1] for one in routes if not one.startswith(public)} == {
            "admin",
            "health",
            "metrics",
        }
        unlisted = [path for path in public if not any(one.startswith(path) for one in routes)]
        assert 404 not in {server.http.get(path).status_code for path in unlisted}


def test_the_charts_migration_runs_with_what_it_is_given(render, postgres, tmp_path):
    [container] = render()["Job"]["spec"]["template"]["spec"]["containers"]
    [variable] = container["env"]
    env = {variable["name"]: postgres.new_database(), "SALTGATE_DATA_DIR": str(tmp_path)}
    output_of(SALTGATE, *container["args"], env=env, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []  # no embedded database
