import json
import re
import shutil
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.heads import write_head
from harness.programs import free_port, running_postgres, running_redis
from saltgate import migrations
from saltgate.billing.core.clock import system_clock
from saltgate.billing.core.store.installation import installation_id
from saltgate.billing.metering.spool import spool_folder
from saltgate.engine.devices import machine
from saltgate.gateway.doctor import database, host
from saltgate.gateway.store import run_job, with_database
from tests.support.commands import said
from tests.support.databases import everything_in, execute
from tests.support.hub import NEW, files_in, running_hub, weights_asked_of
from tests.support.upstream import Whole

SPOOL = Path(__file__).parents[2] / "billing/sample.v1.spool"
PRICE = "prices create remote/name --input 1 --cache-read 0.1 --output 5"


@pytest.fixture
def doctor(run, upstream, monkeypatch):
    """Gives the lines that are not ok."""
    monkeypatch.setattr(host, "_LOW_BYTES", host._LEAST_BYTES)  # whatever disk the tests run on

    def problems(options="", **env):
        result = run(f"doctor --port 0 --upstream remote/name={upstream.url} {options}", **env)
        lines = result.stdout.splitlines()
        assert result.exit_code == any(line.startswith("FAIL") for line in lines), result.output
        assert "hunter2" not in result.output
        return [line for line in lines if not line.startswith("ok")]

    return problems


def assert_named(lines, *starts_and_words):
    assert len(lines) == len(starts_and_words), lines
    for line, (start, words) in zip(lines, starts_and_words, strict=True):
        assert line.startswith(start), line
        assert words in line


def test_a_sound_installation_passes_and_is_left_as_it_was(run, doctor, new_database_url, request):
    if (url := new_database_url()).startswith("postgresql"):
        url = request.getfixturevalue("durable_postgres").new_database()
    for command in ("tenants create Acme", PRICE):
        said(run(f"{command} --database-url {url}"))
    before = everything_in(url)
    with running_redis() as redis:
        assert doctor(f"--database-url {url} --redis-url {redis.url}") == []
        assert (everything_in(url), redis.run("DBSIZE")) == (before, 0)
        redis.run("CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        assert_named(doctor(f"--database-url {url} --redis-url {redis.url}"), ("warn  redis", "noeviction"))


def test_before_the_first_start_it_makes_nothing(doctor, tmp_path):
    assert_named(doctor(), ("warn  database", "the first start will make"))
    assert list(tmp_path.iterdir()) == []


def test_bad_settings_fail_from_any_source(doctor, tmp_path):
    assert_named(doctor("--workers 2"), ("FAIL  settings", "needs --redis-url"))
    assert_named(doctor(SALTGATE_RECORD_DAYS="soon"), ("FAIL  settings", "--record-days"))
    for text, words in (
        ("record_dais = 3", "did you mean 'record_days'"),
        ('admin_key = ["hunter2"]', "string"),
    ):
        (tmp_path / "saltgate.toml").write_text(text)
        assert_named(doctor(), ("FAIL  settings", words))


def test_stores_that_are_down_are_named_without_their_passwords(doctor):
    closed = f"127.0.0.1:{free_port()}"
    lines = doctor(
        f"--database-url postgresql://me:hunter2@{closed}/db --redis-url redis://:hunter2@{closed}"
    )
    assert_named(lines, ("FAIL  database", "check --database-url"), ("FAIL  redis", "check --redis-url"))
    lines = doctor(f"--database-url postgresql://me:a@hunter2@{closed}/db --redis-url hunter2")
    assert_named(lines, ("FAIL  database", "%40"), ("FAIL  redis", "must look like"))


@pytest.fixture
def durable_postgres(postgres):
    """The shared one runs without fsync, which the doctor warns of."""
    with running_postgres() as server:
        yield server


def test_the_schema_and_the_clock(doctor, durable_postgres, monkeypatch):
    option = f"--database-url {(url := durable_postgres.new_database())}"
    assert_named(doctor(option), ("warn  schema", "it is empty"))
    with_database(url, lambda one: migrations.upgrade(one, "0009"))
    assert_named(doctor(option), ("warn  schema", "format 0009, and this release has"))
    execute(url, "UPDATE alembic_version SET version_num = '9999'")
    monkeypatch.setattr(database, "system_clock", lambda: system_clock() + timedelta(hours=1))
    assert_named(doctor(option), ("FAIL  clock", "NTP"), ("FAIL  schema", "upgrade Saltgate"))
    execute(url, "CREATE ROLE app LOGIN IN ROLE pg_read_all_data")
    option = option.replace("postgres@", "app@")
    assert "commit_wait" not in str(doctor(option))
    execute(url, "CREATE SEQUENCE commit_wait")
    assert_named(doctor(option), ("FAIL  database", "UPDATE"), ("FAIL  clock", ""), ("FAIL  schema", ""))


def test_prices_the_spool_and_folders(run, doctor, tmp_path, monkeypatch):
    said(run("tenants create Acme --currency EUR"))
    assert_named(doctor(), ("warn  price of remote/name", "starter price"))
    said(run(PRICE))
    assert_named(doctor(), ("FAIL  price of remote/name", "1 of 1 tenants, such as Acme in EUR"))
    said(run(f"{PRICE} --currency EUR"))
    installation = run_job(f"sqlite:///{tmp_path}/data/saltgate.db", installation_id, None)
    (folder := spool_folder(tmp_path / "data", installation)).mkdir(parents=True)
    shutil.copy(SPOOL, folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert_named(doctor(), ("FAIL  data folder", "make room"), ("FAIL  spool", "1 records wait"))


def test_records_that_wait_are_named_when_their_database_is_down_or_not_given(doctor, tmp_path):
    (folder := spool_folder(tmp_path / "data", "elsewhere")).mkdir(parents=True)
    shutil.copy(SPOOL, folder)
    waiting = ("warn  spool", "1 records wait")
    assert_named(doctor(), ("warn  database", "the first start will make"), waiting)
    down = f"--database-url postgresql://me@127.0.0.1:{free_port()}/db"
    assert_named(doctor(down), ("FAIL  database", "check --database-url"), waiting)


def test_upstreams(doctor, upstream):
    for answer, expected in (
        (Whole(401, {}), ("FAIL  upstream", "api_key")),
        (Whole(503, {}), ("FAIL  upstream", "status 503")),
        (Whole(200, {"data": [{"id": "other"}]}), ("warn  upstream", "such as other")),
    ):
        upstream.models = answer
        assert_named(doctor()[1:], expected)
    assert "cannot reach" in doctor(f"--upstream gone=http://127.0.0.1:{free_port()}")[-1]


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with running_hub(tmp_path / "hub", monkeypatch) as hub:
        hub.commits[NEW] = files_in(tiny_model)
        yield hub


def test_a_model_on_the_hub_is_sized_without_its_weights(run, doctor, hub, monkeypatch):
    options = "--model team/model --device cpu"
    [size] = [line for line in run(f"doctor --port 0 {options}").stdout.splitlines() if "size of" in line]
    assert re.match(r"ok .* it fits: .* of RAM \(.* kB for int8 weights, .* for the download, ", size)
    to_come = ("warn  model team/model", "the next start downloads")
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    assert_named(doctor(options)[1:], to_come, ("warn  size of", "unless this server is what takes"))
    monkeypatch.setattr(machine, "total_memory", lambda: 1000)
    assert_named(doctor(options)[1:], to_come, ("FAIL  size of", "is missing; free some memory"))
    assert weights_asked_of(hub) == []


def test_a_draft_head_is_checked_against_its_model(doctor, tiny_model, tmp_path):
    options = f"--model {tiny_model} --device cpu --draft-model {write_head(tmp_path / 'head')}"
    assert_named(doctor(options)[1:])
    write_head(tmp_path / "head", layer={"hidden_size": 32})
    assert_named(doctor(options)[1:], ("FAIL  start of", "a head for another model"))


def test_a_model_that_cannot_offload_so_much_is_named_and_the_others_are_checked(doctor, tiny_model, hub):
    lines = doctor(f"--model {tiny_model} --model team/model --device cpu --cpu-offload-gb 1")
    failed = [(f"FAIL  start of {name}", "at most") for name in (tiny_model, "team/model")]
    assert_named(lines[1:], ("warn  model team/model", "the next start downloads"), *failed)


def test_models_and_kernels(doctor, tiny_model, tmp_path, hub):
    assert_named(doctor(f"--model {tiny_model} --kernels reference")[1:])
    shutil.copytree(tiny_model, odd := tmp_path / "odd")
    (odd / "config.json").write_text(json.dumps({"model_type": "t5"}))
    assert_named(
        doctor("--model ./odd --model ./missing --model team/model --kernels reference")[1:],
        ("FAIL  model ./odd", "'t5' is not supported"),
        ("FAIL  model ./missing", "is not a folder"),
        ("warn  model team/model", "the next start downloads it"),
    )
    lines = doctor(f"--model {tiny_model} --device cpu --kernels triton --cache-dir odd/config.json/cache")
    assert_named(lines[1:], ("FAIL  cache folder", "--cache-dir"), ("FAIL  kernels", "run on a GPU"))


@pytest.mark.parametrize(
    ("option", "words"),
    [("--tensor-parallel-size 3", "do not divide"), ("--max-model-len 99999", "has only")],
)
def test_settings_that_the_model_cannot_have(doctor, tiny_model, option, words):
    lines = doctor(f"--model {tiny_model} --kernels reference {option}")
    assert_named(lines[1:], ("FAIL  settings of", words))
