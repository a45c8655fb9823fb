"""Starts, stops and deaths of the server's processes."""

import json
import os
import signal
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from harness.programs import wait_for
from tests.support.server import MODEL, Server, serve_tiny

ADMIN_KEY = "an admin key from the environment"
GIVEN_KEY = {"env": {"SALTGATE_ADMIN_KEY": ADMIN_KEY}, "admin_key": ADMIN_KEY}
LONG_CHAT = {
    "model": MODEL,
    "messages": [{"role": "user", "content": "Hi"}],
    "logit_bias": {97: 100},
    "stream": True,
}


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_the_first_start_gives_what_a_new_user_needs_and_logs_no_secret(tmp_path, tiny_model):
    with serve_tiny(tmp_path, tiny_model) as first:
        command = f"API_KEY={first.secret('Demo tenant key: (.*)')}; {first.printed('  (curl .*)')}"
        curl = subprocess.run(command, shell=True, capture_output=True, check=True)
        reply = json.loads(curl.stdout)
        assert first.printed(r"Serving test/tiny on (CPU|GPU)")
    assert first.process.returncode == 0
    assert [one for one in ("sk-sg-", first.admin_key, "/join/") if one in first.output] == []
    for name in ("saltgate.db", "first-start.txt"):
        assert stat.S_IMODE((tmp_path / "data" / name).stat().st_mode) == 0o600

    with serve_tiny(tmp_path, tiny_model, admin_key=first.admin_key) as second:
        assert "sk-sg-" not in second.output
        assert second.secret("Admin key: +(.*)") == first.admin_key
        assert [record["id"] for record in second.admin("GET", "/requests").json()["data"]] == [reply["id"]]
        assert [len(second.admin("GET", path).json()["data"]) for path in ("/tenants", "/prices")] == [1, 1]


@pytest.mark.parametrize("death", [signal.SIGTERM, signal.SIGKILL])
def test_a_hundred_finished_requests_are_a_hundred_records(tmp_path, tiny_model, new_database_url, death):
    arguments = (tmp_path, tiny_model, "--database-url", new_database_url())
    with serve_tiny(*arguments, **GIVEN_KEY) as server, ThreadPoolExecutor(10) as pool:
        assert server.secret("Admin key") is None
        tenant, children = server.new_tenant(), psutil.Process(server.process.pid).children()
        worker = server.child("spawn_main")
        finished = list(pool.map(lambda index: tenant.chat(stream=index % 2 == 0), range(100)))
        worker.send_signal(death)
        server.process.send_signal(death)
        wait_for(lambda: all(map(is_gone, children)))
    with serve_tiny(*arguments, **GIVEN_KEY) as tenant.server:
        assert sorted(record["id"] for record in tenant.records()) == sorted(
            one.headers["x-request-id"] for one in finished
        )


def test_sigterm_lets_a_stream_finish(tmp_path, tiny_model):
    with serve_tiny(tmp_path, tiny_model) as server:
        stream = server.new_tenant().sdk.chat.completions.create(**LONG_CHAT, max_tokens=2000)
        server.process.terminate()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "a" * 2000
        assert server.process.wait(30) == 0
        assert [line["status"] for line in server.logged("request")] == ["completed"]


@pytest.mark.parametrize(
    ("drain_seconds", "signals"),
    [(0, [signal.SIGTERM] * 4), (600, [signal.SIGINT] * 4)],
    ids=["deadline", "Ctrl-C again"],
)
def test_a_stream_that_a_stop_cuts_short_is_told_and_recorded_as_free(
    tmp_path, tiny_model, drain_seconds, signals
):
    with serve_tiny(tmp_path, tiny_model, "--drain-seconds", drain_seconds) as server:
        stream = server.new_tenant().sdk.chat.completions.create(**LONG_CHAT, n=64)
        children = psutil.Process(server.process.pid).children()
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as stalled:
            head = (
                f"POST /admin/v1/tenants HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {server.admin_key}\r\n"
            )
            stalled.sendall(f"{head}content-length: 99\r\n\r\n{{".encode())
            for number in signals:
                os.killpg(server.process.pid, number)  # as a terminal does
                wait_for(lambda: "Stopping" in server.output)
            with pytest.raises(openai.APIError, match="costs nothing"):
                list(stream)
            assert server.process.wait(20) == 0
        wait_for(lambda: all(map(is_gone, children)))
        assert [(line["status"], line["cost"]) for line in server.logged("request")] == [("failed", "0")]


def test_no_process_outlives_a_killed_supervisor(tmp_path, tiny_model):
    with serve_tiny(tmp_path, tiny_model) as server:
        children = psutil.Process(server.process.pid).children()
        server.process.kill()
        wait_for(lambda: all(map(is_gone, children)))


def test_a_dead_engine_costs_nothing_and_comes_back(tmp_path, tiny_model):
    with serve_tiny(tmp_path, tiny_model) as server:
        tenant = server.new_tenant()
        stream = tenant.sdk.chat.completions.create(**LONG_CHAT, n=16)
        server.process.send_signal(signal.SIGSTOP)  # or the engine could be back before it is missed
        server.child("saltgate.engine.process").kill()
        with pytest.raises(openai.APIError, match="costs nothing"):
            list(stream)
        assert server.http.get("/health/ready").status_code == 503
        refused = tenant.chat()
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "2")
        assert [(record["status"], record["cost"]) for record in tenant.records()] == [("failed", "0")]

        server.process.send_signal(signal.SIGCONT)
        wait_for(server.is_ready)
        assert tenant.chat().status_code == 200


def test_one_tenant_filling_the_cache_stops_nobody(tmp_path, tiny_model):
    with serve_tiny(tmp_path, tiny_model, "--kv-cache-tokens", 256) as server, ThreadPoolExecutor(12) as pool:
        greedy, modest = server.new_tenant(), server.new_tenant()
        jobs = [(greedy, letter * 100, 150) for letter in "abcdefgh"] + [
            (modest, letter * 20, 40) for letter in "wxyz"
        ]
        replies = pool.map(
            lambda job: job[0].complete(prompt=job[1], max_tokens=job[2], ignore_eos=True).json(), jobs
        )
        assert [reply["usage"]["completion_tokens"] for reply in replies] == [150] * 8 + [40] * 4
        assert {record["tokens"]["cache_read"] for record in greedy.records() + modest.records()} == {0}


def test_two_models_have_their_own_engines_caches_and_prices(tmp_path, tiny_model):
    (tmp_path / "saltgate.toml").write_text(f"model = {json.dumps([str(tiny_model)] * 2)}\nthreads = 1\n")
    with Server(tmp_path, env={"SALTGATE_SERVED_MODEL_NAME": f"{MODEL}, second"}) as server:
        tenant = server.new_tenant()
        replies = [
            tenant.complete(model=name, prompt="x" * 40, max_tokens=1).json() for name in (MODEL, "second")
        ]
        assert [reply["saltgate"]["cost"] for reply in replies] == ["0.000045", "0.0000044"]
