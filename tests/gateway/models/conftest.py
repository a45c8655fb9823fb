import uuid
from contextlib import ExitStack

import pytest

from harness.programs import wait_for
from tests.support.receiver import SECRET_TEXT, running_receiver
from tests.support.server import Server
from tests.support.upstream import running_upstream


class Catalog(Server):
    def add(self, *upstreams, wait=True, **fields):
        """A model with a new name. Each upstream is a mock, or a mock and its fields."""
        name = f"org/{uuid.uuid4().hex[:8]}"
        self.create("/models", name=name, upstreams=members(*upstreams), **fields)
        if wait:
            wait_for(lambda: set(self.states(name).values()) == {"up"}, 120)
        return name

    def model(self, name):
        return self.admin("GET", f"/models/{name}").raise_for_status().json()

    def states(self, name):
        return {one["name"]: one["state"] for one in self.model(name)["members"]}

    def patch(self, name, params=None, **fields):
        return self.admin("PATCH", f"/models/{name}", json=fields, params=params)

    def alerts_of(self, name):
        own = [one for one in self.receiver.alerts if one["data"].get("model") == name]
        return [(one["type"], one["data"].get("member")) for one in own]


def members(*upstreams):
    pairs = (one if isinstance(one, tuple) else (one, {}) for one in upstreams)
    return [
        {"url": mock.url, "model": "remote/name", "name": name, **fields}
        for name, (mock, fields) in zip("abcdef", pairs, strict=False)
    ]


def attempts(record):
    return [(one["member"], one.get("error")) for one in record["trace"]["attempts"]]


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    with running_receiver() as receiver:
        arguments = "--model", "none", "--threads", 1, "--alert-url", receiver.url
        env = {"SALTGATE_ALERT_SECRET": SECRET_TEXT}
        with Catalog(tmp_path_factory.mktemp("catalog"), *arguments, env=env) as server:
            server.receiver = receiver
            yield server
            assert "Traceback" not in server.output


@pytest.fixture
def mocks():
    with ExitStack() as stack:
        yield [stack.enter_context(running_upstream()) for _ in range(3)]
