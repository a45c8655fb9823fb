import re
import subprocess
import sys

import pytest
from litestar import get
from litestar.testing import TestClient

from gateway.app import create_app
from gateway.config import GatewayConfig
from gateway.services import Services
from gateway.store import migrate
from tests.support.server import bearer

PUBLIC = ("/health/live", "/health/ready", "/metrics", "/openapi.json")


@pytest.fixture
def app(tmp_path):
    migrate(url := f"sqlite:///{tmp_path}/saltgate.db")
    return create_app(Services(GatewayConfig(database_url=url, data_dir=tmp_path), "test", {}))


def test_every_route_refuses_no_key_and_the_wrong_kind_of_key(app, server, tenant):
    closed = [
        (method, re.sub(r"\{.*?\}", tenant.id, route.path))
        for route in app.routes
        for method in route.methods
        if not route.path.startswith(PUBLIC)
    ]
    assert len(closed) > 20
    for method, path in closed:
        wrong_kind = server.admin_key if path.startswith("/v1") else tenant.secret
        for headers in ({}, bearer("sk-sg-guess"), bearer(wrong_kind), {"authorization": "Bearer"}):
            assert server.http.request(method, path, headers=headers).status_code == 401, (method, path)
        for host in ("x/health/live?", "[", "a b"):
            assert server.http.request(method, path, headers={"host": host}).status_code in (400, 401)


def test_the_public_routes_need_no_key(server):
    assert [server.http.get(path).status_code for path in PUBLIC] == [200] * 4


def test_a_route_that_says_nothing_is_closed(app):
    @get("/forgotten")
    async def forgotten() -> str:
        return "secret"

    app.register(forgotten)
    with TestClient(app) as client:
        assert client.get("/forgotten").status_code == 401


def test_a_worker_never_loads_torch():
    program = "import sys, gateway.cli, gateway.server.serve; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
