"""A pool without room for all its replicas, whose model is replaced under the same name."""

import shutil

import pytest

from harness.checkpoints import write_checkpoint
from harness.programs import wait_for
from harness.ray_cluster import running_ray
from tests.gateway.pools.test_on_ray import ask_leased
from tests.support.pools import SMALL, replicas, serve_on_ray

pytestmark = pytest.mark.own_network


def test_a_gateway_uses_only_replicas_of_its_own_model_and_block_size(tmp_path, tiny_model):
    other = write_checkpoint(tmp_path / "other", family="qwen3")
    broken = shutil.copytree(other, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut off")

    def start(model, *more):
        return serve_on_ray(tmp_path, "gateway", model, cluster.address, *SMALL, *more)

    def reply(server):
        answer = server.new_tenant().complete(temperature=0, max_tokens=16, ignore_eos=True)
        return answer.raise_for_status().json()["choices"]

    with running_ray(1) as cluster:
        with start(tiny_model, "--prefill-replicas", 1) as server:
            old_reply = reply(server)
            [waiting] = wait_for(
                lambda: [
                    one for one in server.logged("replica waiting") if one["id"] == replicas(server)[1]["id"]
                ]
            )
            assert waiting["detail"] == "for a Ray node with 1 free CPUs"

        with start(other, "--block-size", 32) as server:
            written, _ = ask_leased(tenant := server.new_tenant(), "A preamble. " * 30)
            assert written.cache_creation_input_tokens == 352
            assert reply(server) != old_reply
            server.admin("DELETE", f"/tenants/{tenant.id}/cache").raise_for_status()

        with pytest.raises(AssertionError, match="no replica of test/tiny can start"):
            start(broken, "--block-size", 32)
