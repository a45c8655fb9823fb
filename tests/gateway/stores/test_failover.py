"""A real primary and standby, and a server that is never restarted."""

import pytest

from harness.programs import running_postgres, wait_for
from tests.support.commands import said
from tests.support.forwarder import forwarding_to
from tests.support.server import serve_upstream


@pytest.fixture(scope="module")
def pair(postgres):
    """The primary, then the standby."""
    with running_postgres() as primary, running_postgres(standby_of=primary) as standby:
        yield [primary, standby]


def fail_over(pair):
    pair[0].fail_over_to(pair[1])
    pair.reverse()


def assert_recovers(server, tenant, run, requests_so_far):
    wait_for(lambda: server.admin("POST", "/tenants", json={"name": "After"}).status_code == 201)
    wait_for(lambda: tenant.chat().status_code == 200)
    wait_for(lambda: len(tenant.records()) == requests_so_far + 1)
    wait_for(lambda: run(["reconcile", *server.store_options]).exit_code == 0)
    assert "Traceback" not in server.output


def test_with_several_hosts_it_finds_the_new_primary(pair, upstream, run, tmp_path):
    url = pair[0].new_database().replace("@", f"@127.0.0.1:{pair[1].port},")  # the standby first
    with serve_upstream(tmp_path, upstream, "--database-url", url) as server:
        tenant = server.new_tenant(credit="1")
        for requests in (1, 3):
            assert tenant.chat().status_code == 200
            fail_over(pair)
            assert_recovers(server, tenant, run, requests)


@pytest.mark.parametrize("keeps_sessions", [False, True])
def test_it_follows_one_address_that_moves_late(pair, upstream, run, tmp_path, keeps_sessions):
    old = pair[0]
    with forwarding_to(old.port) as address:
        url = (direct := old.new_database()).replace(f":{old.port}/", f":{address.port}/")
        with serve_upstream(tmp_path, upstream, "--database-url", url) as server:
            tenant = server.new_tenant(credit="1")
            assert tenant.chat().status_code == 200
            if keeps_sessions:  # as providers fence a primary
                old.run("ALTER SYSTEM SET default_transaction_read_only = on")
                old.run("SELECT pg_reload_conf()")
                wait_for(lambda: old.run("SHOW transaction_read_only") == "on")
                pair[1].run("SELECT pg_promote()")
            else:
                fail_over(pair)
            assert tenant.chat().status_code == 200  # into the spool
            assert server.admin("POST", "/tenants", json={"name": "Meanwhile"}).status_code == 503
            said(run(f"backup {tmp_path}/from-a-reader --database-url {direct}"))
            address.target_port = next(one.port for one in pair if one is not old)
            assert_recovers(server, tenant, run, 2)
