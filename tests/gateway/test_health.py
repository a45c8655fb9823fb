"""Health means progress, and one model's failure is that model's alone."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from harness.programs import free_port, wait_for
from tests.engine.test_broken_logits import POISON, poisoned
from tests.support.server import MODEL, Server, bearer, code_of, events_of, serve_tiny


def states(server):
    return server.http.get("/health/ready", headers=bearer(server.admin_key)).json()["models"]


def gauges(server):
    found = server.metrics(server.admin_key).items()
    return {key[1]: value for key, value in found if key[0] == "saltgate_model_ready"}


def test_one_of_two_upstreams_is_down(tmp_path, upstream):
    dead = f"dead=http://127.0.0.1:{free_port()}/v1"
    with Server(tmp_path, "--upstream", dead, "--upstream", f"{MODEL}={upstream.url}") as server:
        tenant = server.new_tenant()
        for headers in ({}, bearer(tenant.secret), bearer("wrong")):
            response = server.http.get("/health/ready", headers=headers)
            assert (response.status_code, response.json()) == (200, {"status": "ready"})
        assert states(server) == {"dead": "down", MODEL: "ready"}
        wait_for(lambda: gauges(server) == {"dead": 0, MODEL: 1})
        assert tenant.chat().status_code == 200


def test_logits_that_are_not_numbers_are_an_error_and_free(tmp_path, tiny_model):
    model = poisoned(tiny_model, tmp_path / "model", "model.embed_tokens.weight", POISON, float("nan"))
    with serve_tiny(tmp_path, model) as server:
        tenant = server.new_tenant()
        assert code_of(tenant.complete(prompt=[1, POISON])) == (503, "model_unavailable")
        with tenant.stream(max_tokens=9, logit_bias={POISON: 100}) as stream:
            assert "not a number" in events_of(stream.read().decode())[-1]["error"]["message"]
        assert [(one["status"], one["cost"]) for one in tenant.records()] == [("failed", "0")] * 2
        assert tenant.complete(logit_bias={POISON: -100}).status_code == 200


def test_a_frozen_engine_is_replaced_and_one_that_cannot_be_leaves_the_rest_serving(
    tmp_path, tiny_model, upstream
):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with serve_tiny(tmp_path, model, "--upstream", f"other={upstream.url}") as server:
        tenant = server.new_tenant(credit="1", limits={"concurrent_requests": 2}, models=[MODEL, "other"])
        weights = (model / "model.safetensors").rename(tmp_path / "away")
        (engine := server.child("saltgate.engine.process")).suspend()
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(tenant.chat)
            with tenant.abandoning({"model": MODEL, "prompt": "Hi"}):
                wait_for(lambda: server.metrics()["saltgate_running_requests",] == 2)
            assert code_of(waiting.result()) == (503, "model_unavailable")
        wait_for(lambda: server.logged("engine hung, restarting"))
        wait_for(lambda: [(one["status"], one["cost"]) for one in tenant.records()] == [("failed", "0")] * 2)
        wait_for(lambda: not engine.is_running() and server.metrics(server.admin_key)["saltgate_holds",] == 0)
        assert tenant.balance() == "1"

        wait_for(lambda: server.logged("engine did not restart"), 120)
        assert (server.is_ready(), states(server)) == (True, {MODEL: "down", "other": "ready"})
        assert (tenant.chat().status_code, tenant.chat(model="other").status_code) == (503, 200)

        weights.rename(model / "model.safetensors")
        wait_for(lambda: states(server)[MODEL] == "ready", 120)
        assert tenant.chat().status_code == 200
        assert "Traceback" not in server.output
