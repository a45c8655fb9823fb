"""A replica whose two stages are on two nodes of Ray."""

import time

import pytest

from harness.programs import wait_for
from harness.ray_cluster import running_ray
from saltgate.engine.distributed.handshake import call
from saltgate.engine.messages import Endpoint
from tests.support.pools import SMALL, ask_leased, await_ready, counted, processes_of, replicas, serve_on_ray

pytestmark = pytest.mark.own_network


def test_a_replica_has_a_stage_on_each_node_and_keeps_its_leases_when_one_dies(tmp_path, tiny_model):
    options = "--pipeline-parallel-size", 2, *SMALL
    with (
        running_ray(1, 1) as cluster,
        serve_on_ray(tmp_path, "one", tiny_model, cluster.address, *options) as server,
    ):
        await_ready(server, decode=1)
        tenant, text, [replica] = server.new_tenant(), "A preamble in two stages. " * 15, replicas(server)
        written = ask_leased(tenant, text)[0].cache_creation_input_tokens
        reply = tenant.complete(max_tokens=20, temperature=0).json()["choices"]
        wait_for(lambda: len(list(tmp_path.glob("cache/**/*.kv"))) >= written // 16 > 20)

        [other] = set(cluster.nodes) - {processes_of(cluster, replica)[0]}
        [actor] = [one for one in other.processes() if "StageActor" in "".join(one.cmdline()[:1])]
        [stage] = actor.children()
        [address] = [one.laddr for one in stage.net_connections() if one.status == "LISTEN"]
        assert address.ip == "127.0.0.1"
        with pytest.raises(ConnectionError):
            call(Endpoint(*address), b"another key", time.monotonic() + 60)

        assert tenant.cost_of_a_stream_that_loses(actor, stage) == 0  # so that it comes back at another port
        wait_for(lambda: tenant.complete(max_tokens=20, temperature=0).json().get("choices") == reply, 180)
        read, reused = ask_leased(tenant, text)
        assert (read.cache_read_input_tokens, reused, counted(server, "cache_lost_tokens")) == (
            written,
            written,
            0,
        )

        assert server.admin("DELETE", f"/replicas/{replica['id']}?force=true").status_code == 202
        wait_for(lambda: not replicas(server), 120)
        assert "Traceback" not in server.output
