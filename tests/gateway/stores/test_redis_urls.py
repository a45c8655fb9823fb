"""Redis as providers rent it: over TLS, for a user with few rights, and with a primary that moves."""

import tempfile
from pathlib import Path

import pytest

from harness.programs import free_port, running_redis, wait_for, write_certificate
from tests.support.commands import said
from tests.support.forwarder import forwarding_to
from tests.support.server import code_of, serve_upstream


@pytest.fixture(scope="module")
def rented(redis_url):
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        (certificate, key), port = write_certificate(Path(folder)), free_port()
        options = (
            f"--tls-port {port} --tls-cert-file {certificate} --tls-key-file {key} --tls-auth-clients no"
        )
        with running_redis(*options.split(), "--unixsocket", f"{folder}/socket") as redis:
            redis.run(
                "ACL",
                "SETUSER",
                "app",
                "on",
                ">hunter2",
                "~saltgate:*",
                "resetchannels",
                "+@all",
                "-@dangerous",
            )
            redis.untrusted = f"rediss://app:hunter2@127.0.0.1:{port}/2"
            redis.urls = {
                "rediss": f"{redis.untrusted}?ssl_ca_certs={certificate}",
                "unix": f"unix://app:hunter2@{folder}/socket?db=3",
            }
            yield redis


@pytest.fixture
def doctor(run, upstream):
    def line_about_redis(url, exit_code):
        output = said(run(f"doctor --port 0 --upstream m={upstream.url} --redis-url {url}"), exit_code)
        assert "hunter2" not in output
        return next(line for line in output.splitlines() if " redis: " in line)

    return line_about_redis


@pytest.mark.parametrize("scheme", ["rediss", "unix"])
def test_a_user_without_dangerous_commands_passes_and_serves(rented, doctor, upstream, tmp_path, scheme):
    assert doctor(rented.urls[scheme], 0).startswith("ok")
    with serve_upstream(tmp_path, upstream, "--redis-url", rented.urls[scheme]) as server:
        tenant = server.new_tenant(limits={"requests_per_minute": 2})
        assert [tenant.chat().status_code for _ in range(3)] == [200, 200, 429]
        rented.run("FLUSHALL")
        wait_for(lambda: tenant.chat().status_code == 429)
        # This user has no channels, so it cannot ask other workers.
        health = server.admin("GET", "/health").json()
        assert (len(health["workers"]), health["is_complete"]) == (1, False)
        assert "give Redis's user &saltgate:*" in server.output


def test_what_would_keep_it_from_serving_is_named(rented, doctor):
    assert "certificate verify failed" in doctor(rented.untrusted, 1)
    assert "'ssl_verify'" in doctor(f"{rented.untrusted}?ssl_verify=1", 1)
    rented.run("ACL", "SETUSER", "reader", "on", ">hunter2", "~*", "+@all", "-@write")
    assert "can't run this command" in doctor(rented.url.replace("//", "//reader:hunter2@"), 1)


def test_it_leaves_a_former_primary_that_answers_as_a_replica(redis_url, doctor, upstream, tmp_path):
    with (
        running_redis() as old,
        running_redis() as new,
        forwarding_to(old.port) as address,
        serve_upstream(tmp_path, upstream, "--redis-url", f"redis://127.0.0.1:{address.port}") as server,
    ):
        tenant = server.new_tenant(limits={"requests_per_minute": 2})
        assert tenant.chat().status_code == 200
        old.run("REPLICAOF", "127.0.0.1", str(new.port))
        assert code_of(tenant.chat()) == (503, "limits_unavailable")
        assert "read only replica" in doctor(old.url, 1)
        address.target_port = new.port
        wait_for(server.is_ready)
        assert [tenant.chat().status_code for _ in range(2)] == [200, 429]
