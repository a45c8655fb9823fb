import os
import socket
from itertools import count

import pytest

from harness.checkpoints import write_checkpoint
from harness.programs import free_port, wait_for
from saltgate.billing.accounts.credentials import hash_secret
from saltgate.gateway.server import serve as server_module
from tests.support.commands import answer
from tests.support.server import MODEL, Tenant, bearer, serve_tiny


def test_commands_manage_a_running_server(tmp_path, tiny_model, new_database_url, run, monkeypatch):
    monkeypatch.setenv("SALTGATE_DATABASE_URL", new_database_url())
    with serve_tiny(tmp_path, tiny_model) as server:
        created = answer(run("tenants create 'Acme Ltd' --currency eur"))
        rates = "--input 1 --output 5 --cache-read 0.1 --cache-write 30m=1.25 --implicit-ttl off"
        price = answer(run(f"prices create {MODEL} --tenant 'Acme Ltd' {rates}"))
        assert (price["currency"], price["implicit_ttl"], price["per_million"]["cache_write"]) == (
            "EUR",
            None,
            {"30m": "1.25"},
        )
        key = answer(run(f"keys create {created['id']} --name laptop"))
        tenant = Tenant(created["id"], key["id"], key["secret"], server)
        wait_for(lambda: tenant.complete(max_tokens=1).status_code == 200)
        answer(run("tenants credit 'Acme Ltd' 10 --reference wire"))
        assert [one["balance"] for one in answer(run("tenants list"))] == ["9.999993", "0"]

        answer(run("tenants update 'Acme Ltd' --cache-tokens 2000"))
        tenant.chat(messages=[{"role": "user", "content": "x" * 1100}], prompt_cache_breakpoint={})
        assert [lease["stop"] for lease in answer(run("cache leases 'Acme Ltd'"))] == [1104]
        assert answer(run("cache advice 'Acme Ltd'"))["tenant"]["write_premium"] == "0.000276"
        wait_for(lambda: len(list(tmp_path.rglob("*.kv"))) == 69)
        monkeypatch.setattr(server_module.signal, "signal", lambda *_: None)
        monkeypatch.setattr(server_module, "configure_logging", lambda _: None)
        resized = run(f"serve --port 0 --model {tiny_model} --served-model-name {MODEL} --block-size 32")
        assert (resized.exit_code, "leases with --block-size 16 until" in resized.stderr) == (1, True)
        hybrid = write_checkpoint(tmp_path / "hybrid", family="qwen3_5_text")
        swapped = run(f"serve --port 0 --model {hybrid} --served-model-name {MODEL}")
        assert (swapped.exit_code, "with running state cannot serve" in swapped.stderr) == (1, True)
        assert answer(run("cache purge 'Acme Ltd'"))["limits"]["cache_tokens"] == 2000
        assert answer(run("cache leases")) == []
        wait_for(lambda: not any(name.endswith(".kv") for *_, names in os.walk(tmp_path) for name in names))

        future = answer(run(f"prices create {MODEL} {rates} --effective-from 2999-01-01T00:00:00Z"))
        assert (
            answer(run(f"prices withdraw {future['id']}")) == answer(run(f"prices list --model {MODEL}"))[0]
        )

        revoked = answer(run(f"keys revoke {key['id']}"))
        assert answer(run("keys list 'Acme Ltd'")) == [revoked | {"old_secrets": []}]
        wait_for(lambda: tenant.complete().status_code == 401)

        lost, server.admin_key = server.admin_key, answer(run("admin-key replace"))["secret"]
        wait_for(lambda: server.admin("GET", "/tenants").status_code == 200)
        assert server.http.get("/admin/v1/tenants", headers=bearer(lost)).status_code == 401


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("keys create nobody", "no tenant"),
        ("cache purge nobody", "no tenant"),
        ("tenants create Acme --cache-tokens -1", "limits.cache_tokens"),
        ("serve --port 0 --cache-share nan", "from 0 to 1"),
        ("serve --port 0 --upstream a=http://127.0.0.1:1/v1 --block-size 32", "is for an engine"),
        ("keys revoke key_x", "no key"),
        ("keys create \udcff", "not valid"),
        ("admin-key replace", "give the server's --data-dir"),
        ("serve --host a..b", "cannot listen"),
        ("prices create m --input 1,5 --output 1 --cache-read 1", "per_million.input"),
        ("tenants list --database-url mysql://x", "must look like postgresql://"),
        (
            f"tenants list --database-url postgresql://me:hunter2@127.0.0.1:{free_port()}/x",
            "cannot use the database",
        ),
        ("serve --port 0 --model ./nowhere", "not a folder"),
        ("serve --port 0 --model .", "has no config.json"),
        ("serve --port 0 --model a --model b --served-model-name c", "once for each --model"),
        ("serve --port 0 --model a --model a", "same name"),
        ("serve --port 0 --workers 2", "more than one worker needs --redis-url: without Redis"),
        ("serve --port 0 --redis-url hunter2", "must look like redis://"),
        (f"serve --port 0 --redis-url redis://:hunter2@127.0.0.1:{free_port()}", "cannot use Redis"),
        ("serve --port 0 --upstream http://127.0.0.1:1/v1", "NAME=URL"),
        ("serve --port 0 --upstream a=127.0.0.1:1", "starts with http://"),
        ("serve --port 0 --upstream a=http://me:hunter2@127.0.0.1:1", "api_key"),
        ("serve --port 0 --upstream a=http://127.0.0.1:1/v1/chat/completions", "names a route"),
        (
            "serve --port 0 --upstream a=http://127.0.0.1:1 --draft-model b",
            "--draft-model is for an engine",
        ),
        ("serve --port 0 --otlp-endpoint collector", "starts with http://"),
        ("tenants create a --requests-per-minute many", "limits.requests_per_minute"),
        ("tenants create a --monthly-budget 1,5", "limits.monthly_budget"),
        ("tenants create a --model-limits m:speed=1", "--model-limits: Expected each of requests_per_minute"),
        ("reconcile", "give the server's --data-dir"),
    ],
    ids=count(),
)
def test_a_mistake_is_one_clear_error(run, line, cause):
    result = run(line)
    assert result.exit_code != 0
    assert cause in result.stderr
    assert "hunter2" not in result.output


def test_a_date_is_in_the_billing_time_zone(run):
    answer(run("billing set --timezone Europe/Stockholm"))
    answer(run("tenants create Acme"))
    key = answer(run("keys create Acme --expires-at 2999-01-01"))
    later = answer(run(f"keys update {key['id']} --expires-at '2999-02-01 12:00'"))
    price = answer(run("prices create m --input 1 --output 1 --cache-read 1 --effective-from 2999-01-01"))
    assert key["expires_at"] == price["effective_from"] == "2998-12-31T23:00:00Z"
    assert later["expires_at"] == "2999-02-01T11:00:00Z"
    assert "must be a date or a time such as" in run("keys create Acme --expires-at 01/02/2999").stderr


def test_the_files_version_may_be_in_quotes_as_other_numbers_may(run, tmp_path):
    (tmp_path / "saltgate.toml").write_text('version = "1"\n')
    assert answer(run("tenants list")) == []


def test_commands_set_limits_and_are_audited(run):
    answer(run("tenants create Acme --billing prepaid --monthly-budget 9.50 --allowed-models 'a, b'"))
    limits = answer(run("tenants update Acme --requests-per-minute 60 --monthly-budget none"))["limits"]
    assert {name: limit for name, limit in limits.items() if limit} == {
        "requests_per_minute": 60,
        "allowed_models": ["a", "b"],
    }
    key = answer(run("keys create Acme --concurrent-requests 2 --expires-at 2999-01-01T00:00:00Z"))
    assert answer(run(f"keys update {key['id']} --expires-at none"))["expires_at"] is None
    rotated = answer(run(f"keys rotate {key['id']} --overlap-seconds 60"))
    assert (rotated["limits"]["concurrent_requests"], rotated["secret"] != key["secret"]) == (2, True)
    assert [bool(answer(run(f"tenants {verb} Acme"))["suspended_at"]) for verb in ("suspend", "resume")] == [
        True,
        False,
    ]
    events = answer(run("audit --tenant Acme"))
    assert (len(events), events[-2]["details"]) == (
        7,
        {"limits": {"requests_per_minute": 60, "monthly_budget": None}},
    )
    assert all(event["actor"].startswith("cli:") for event in events)
    assert events[-2]["changes"] == ["Requests per minute none to 60", "Monthly budget 9.50 to none (USD)"]
    assert answer(run("audit --action tenant.update --actor cli --from 2020-01-01")) == [events[-2]]
    assert answer(run("audit --to 2020-01-01")) == []
    for command in ("tenants update Acme", f"keys update {key['id']}", "plans create Gold"):
        assert "names no model" in run(f"{command} --allowed-models ,").stderr


def test_limits_on_models_are_replaced_together_and_left_alone_by_other_changes(run):
    def limits(line):
        return answer(run(line))["limits"]

    both = "--model-limits 'a:8b: daily_budget=5, tokens_per_minute=9' --model-limits b:monthly_budget=1"
    first = limits(f"tenants create Acme --daily-budget 2 {both}")
    assert (first["models"]["a:8b"]["tokens_per_minute"], first["models"]["b"]["monthly_budget"]) == (9, "1")
    assert limits("tenants update Acme --total-budget 7") == first | {"total_budget": "7"}
    assert list(limits("tenants update Acme --model-limits c:daily_budget=1")["models"]) == ["c"]
    assert limits("tenants update Acme --model-limits none")["models"] is None


def test_a_start_that_fails_does_not_use_up_the_keys(run, tiny_model):
    result = run(f"serve --port 0 --model {tiny_model} --max-model-len 99999")
    assert "only 2048 positions" in result.stderr
    assert answer(run("tenants list")) == []


def test_a_port_in_use_is_refused(run):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        assert "in use" in run(f"serve --port {taken.getsockname()[1]}").stderr


def test_an_ambiguous_name_is_refused(run):
    for _ in range(2):
        run("tenants create twin")
    assert "give the id" in run("keys create twin").stderr


def test_an_admin_key_from_the_environment_cannot_be_replaced(run):
    assert "change it there" in run("admin-key replace", SALTGATE_ADMIN_KEY="mine").stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flag_beats_a_variable_which_beats_the_file(run, tmp_path, monkeypatch, encoding):
    started = []
    monkeypatch.setattr(server_module, "serve", lambda *arguments: started.extend(arguments))
    content = (
        'version = 1\nmodel = "from/file"\nmax-num-seqs = 1\nblock_size = 1\nthreads = 1\nadmin_key = "k"\n'
    )
    (tmp_path / "other.toml").write_text(content, encoding=encoding, newline="\r\n")
    run("serve --port 0 --config other.toml --threads 3", SALTGATE_THREADS="2", SALTGATE_BLOCK_SIZE="2")
    _, gateway, engines, _ = started
    config = engines["from/file"]
    assert (config.max_num_seqs, config.block_size, config.threads) == (1, 2, 3)
    assert gateway.admin_key_hash == hash_secret("k")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prot = 1", "did you mean 'port'"),
        ("port = 80.5", "not a valid integer"),
        ("port = true", "must be a string or a number"),
        ("port = ", "line 1"),
        ('data_dir = ""', "data_dir is empty"),
        ("version = 2", "version 2"),
        ("[upstreams.a]", "'url' is required"),
        ("[upstreams.llama-3.3]", "its name in quotes"),
        ("[upstream.a]\nkey = 'k'", "unknown field `key`"),
        ("upstreams = 1", "give each upstream a table"),
    ],
)
def test_a_bad_config_file_is_refused_with_its_cause(run, tmp_path, content, cause):
    (tmp_path / "saltgate.toml").write_text(content + "\n")
    assert cause in run("serve").stderr
