"""A real server whose model is split between two ranks, or two stages."""

import psutil
import pytest

from harness.programs import wait_for
from tests.gateway.caching.test_keeping import LOST, SETTINGS, ask, flood
from tests.support.server import Tenant, serve_tiny

pytestmark = pytest.mark.own_network

EXACT = (*SETTINGS, "--device", "cpu", "--quantization", "none", "--dtype", "float32")
TEXT = "Salt and water. " * 20


def words_and_counts(tenant):
    [choice], counts = ask(tenant, TEXT)
    return [one["bytes"] for one in choice["logprobs"]["content"]], counts


def served_and_billed(tenant):
    replies = [words_and_counts(tenant)]
    flood(tenant.server, 1)  # so that the lease is read from disk
    replies.append(words_and_counts(tenant))
    plain = tenant.complete(prompt="Once", max_tokens=30, temperature=0, n=2, ignore_eos=True).json()
    return replies, plain["choices"], [(one["tokens"], one["cost"]) for one in tenant.records()]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def expected(tmp_path_factory, tiny_model):
    with serve_tiny(tmp_path_factory.mktemp("alone"), tiny_model, *EXACT, "--threads", 1) as server:
        return served_and_billed(server.new_tenant())


def test_two_stages_give_the_same_tokens_and_bill_and_one_that_dies_costs_nothing(
    tmp_path, tiny_model, expected
):
    with serve_tiny(tmp_path, tiny_model, *EXACT, "--pipeline-parallel-size", 2, "--threads", 2) as server:
        assert "2 stages (1, 1 layers), each on a CPU (1 thread)" in server.output
        tenant = server.new_tenant()
        assert served_and_billed(tenant) == expected
        [stage] = server.child("saltgate.engine.process").children()
        assert stage.net_connections("inet") == []
        wait_for(lambda: len(server.block_files(tenant)) >= 320 // 16)

        assert tenant.cost_of_a_stream_that_loses(stage) == 0
        wait_for(lambda: server.logged("engine died, restarting") and server.is_ready(), 120)
        assert words_and_counts(tenant) == expected[0][1]
        assert server.metrics()[LOST] == 0
        [stage] = server.child("saltgate.engine.process").children()
        assert "Traceback" not in server.output
    wait_for(lambda: has_ended(stage))


def test_tokens_and_bill_are_the_single_engines_and_a_lease_outlives_any_rank(tmp_path, tiny_model, expected):
    read = expected[0][1]
    assert read[1] == (320, 0, 320)

    with serve_tiny(tmp_path, tiny_model, *EXACT, "--tensor-parallel-size", 2) as first:
        assert "2 ranks" in first.output
        assert served_and_billed(tenant := first.new_tenant()) == expected
        [rank] = (engine := first.child("saltgate.engine.process")).children()
        rank.kill()
        wait_for(lambda: has_ended(engine))
        wait_for(lambda: first.logged("engine died, restarting") and first.is_ready(), 120)
        assert words_and_counts(tenant) == read
        [rank] = first.child("saltgate.engine.process").children()
        assert "Traceback" not in first.output
    wait_for(lambda: has_ended(rank))

    (tmp_path / "saltgate.toml").write_text('[models."test/tiny"]\ntensor_parallel_size = 2')
    with serve_tiny(tmp_path, tiny_model, *EXACT, admin_key=first.admin_key) as second:
        assert words_and_counts(Tenant(tenant.id, tenant.key_id, tenant.secret, second)) == read
        assert second.metrics()[LOST] == 0
        [rank] = second.child("saltgate.engine.process").children()
        rank.suspend()
        wait_for(lambda: has_ended(rank), 60)
        wait_for(lambda: second.logged("engine hung, restarting") and second.is_ready(), 120)
        [rank] = (engine := second.child("saltgate.engine.process")).children()
        rank.suspend()
        engine.kill()
        wait_for(lambda: has_ended(rank))
