"""The URLs that providers give, against a PostgreSQL with TLS and passwords."""

import shutil
import signal
import socket
import ssl

import psutil
import pytest
from sqlalchemy import text

from harness import programs
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store import durability
from saltgate.billing.core.store.database import Database
from tests.support.commands import said
from tests.support.databases import execute

PASSWORD = "hunter2/#?%"
ENCODED = "hunter2%2F%23%3F%25"
IS_ENCRYPTED = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


@pytest.fixture(scope="module")
def rented(postgres):
    with programs.running_postgres() as server:
        server.run(f"CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'")
        server.run("CREATE DATABASE books OWNER app")
        server.stop()
        server.certificate, key = programs.write_certificate(server.data)
        shutil.chown(key, server.data.owner())
        server.configure(ssl="on", ssl_cert_file=server.certificate, ssl_key_file=key)
        server.configure(timezone="Pacific/Auckland", datestyle="German")
        rules = "host all postgres 127.0.0.1/32 trust\nhost all app 127.0.0.1/32 scram-sha-256\n"
        (server.data / "pg_hba.conf").write_text(rules)
        server.start()
        server.url = f"postgresql://app:{ENCODED}@127.0.0.1:{server.port}/books"
        execute(server.url, f"CREATE SEQUENCE {durability.SEQUENCE}")
        yield server


@pytest.mark.parametrize(
    "options",
    [
        "sslmode=require&channel_binding=require",
        "connect_timeout=3&keepalives=1&keepalives_idle=30&keepalives_count=3&tcp_user_timeout=9000",
        "sslmode=verify-full&sslrootcert={certificate}&ssl_min_protocol_version=TLSv1.3&sslsni=1",
        "require_auth=scram-sha-256&gssencmode=disable&target_session_attrs=primary&client_encoding=LATIN1",
        "application_name=me@example.com&load_balance_hosts=random",
    ],
)
def test_libpqs_options_connect(rented, options):
    url = f"{rented.url}?{options.format(certificate=rented.certificate)}"
    assert execute(url, IS_ENCRYPTED + " AND length('€') = 1") == [(True,)]


@pytest.mark.parametrize(
    "form",
    [
        "postgres://app:{raw}@127.0.0.1:{port}/books",
        "postgresql+asyncpg://app:{encoded}@127.0.0.1:{port}/books",
        "postgresql://app:{encoded}@127.0.0.1:{closed},127.0.0.1:{port}/books",
        "postgresql://127.0.0.1:{port}/books?user=app&password={encoded}&application_name=a@b",
        "postgresql:///books?host=127.0.0.1,127.0.0.1&port={closed},{port}&user=app&password={encoded}",
        "host=127.0.0.1 port={port} dbname=books user=app password='{raw}'",
    ],
)
def test_each_form_connects_and_is_shown_without_its_password(rented, form):
    url = form.format(raw=PASSWORD, encoded=ENCODED, port=rented.port, closed=programs.free_port())
    assert execute(url, "SELECT current_user") == [("app",)]
    assert str(Database(url)).startswith("postgresql://app:***@127.0.0.1:")
    assert str(Database(url)).endswith(f":{rented.port}/books")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("sslmode=disable&channel_binding=require", "channel binding required"),
        ("require_auth=md5", "authentication method requirement"),
        ("sslmode=verify-full&sslrootcert=system", "certificate verify failed"),
        ("sslmode=verify-ca&sslrootcert=/missing.pem", "/missing.pem"),
        ("target_session_attrs=standby", "not in hot standby"),
        ("sslmode=required", 'invalid sslmode value: "required"'),
        ("connect_timeout=soon", "connect_timeout"),
        ("sslmod=require", '"sslmod"'),
        ("sslmode", '"sslmode"'),
        ("password=hunter2%zz", "must look like"),
    ],
)
def test_an_option_that_is_bad_or_not_met_is_named(rented, run, monkeypatch, options, words):
    monkeypatch.setattr("os.environ", {})  # which `sslrootcert=system` adds to
    output = said(run(["migrate", "--database-url", f"{rented.url}?{options}"]), 1)
    assert words in output
    assert "hunter2" not in output


def test_the_systems_certificates_are_where_python_finds_them(rented, monkeypatch):
    paths = ssl.get_default_verify_paths()._replace(cafile=str(rented.certificate), capath=None)
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    monkeypatch.setenv("SSL_CERT_FILE", "")  # so that it is put back
    monkeypatch.delenv("SSL_CERT_FILE")
    assert execute(f"{rented.url}?sslrootcert=system", IS_ENCRYPTED) == [(True,)]


def test_variables_apply_as_for_psql(rented, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    monkeypatch.setenv("PGSSLMODE", "disable")
    assert execute(rented.url.replace(f":{ENCODED}", ""), IS_ENCRYPTED) == [(False,)]


def test_options_choose_the_schema_and_times_are_utc_whatever_the_server_prefers(rented, run):
    execute(rented.url, "CREATE SCHEMA gateway")
    url = f"{rented.url}?options=-c%20search_path%3Dgateway"
    said(run(f"tenants create Acme --database-url {url}"))
    [(created_at,)] = execute(rented.url, "SELECT created_at FROM gateway.tenants")
    assert created_at.tzname() == "UTC"


def test_a_host_that_never_answers_is_passed_over(rented):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = rented.url.replace("@", f"@127.0.0.1:{silent.getsockname()[1]},") + "?connect_timeout=2"
        assert execute(url, "SELECT 1") == [(1,)]


async def test_a_statement_that_gets_no_answer_is_an_outage_that_passes(rented):
    database = Database(rented.url, statement_seconds=0.5)
    [(process_id,)] = await database.commit_statement("SELECT pg_backend_pid()")
    psutil.Process(process_id).send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(StoreError, match="no answer within"):
            await database.commit_statement("SELECT 1")
    finally:
        psutil.Process(process_id).send_signal(signal.SIGCONT)
    with pytest.raises(StoreError, match="no answer within"):
        async with database.read() as tx:
            await tx.connection.execute(text("SELECT pg_sleep(60)"))
    assert await database.commit_statement("SELECT 1") == [(1,)]
    await database.close()


async def test_a_session_of_our_own_prepares_the_group_commit(rented):
    database = Database(rented.url)
    statement = "SELECT generic_plans FROM pg_prepared_statements WHERE statement = current_query()"
    await database.commit_statement(statement)
    assert await database.commit_statement(statement) == [(2,)]
    await database.close()


async def test_a_session_that_ends_at_any_point_is_replaced_without_a_traceback(rented, caplog):
    database = Database(rented.url, statement_seconds=30)
    async with database.write() as tx:
        driver = (await tx.connection.get_raw_connection()).driver_connection
        commit = driver.commit

        async def commit_and_lose_the_server():
            await commit()
            driver.pgconn.finish()

        driver.commit = commit_and_lose_the_server
    ending = text("SELECT CASE WHEN :row = 0 THEN pg_terminate_backend(pg_backend_pid()) END")
    for rows in (1, 2, 500):  # several go in a pipeline
        with pytest.raises(StoreError):
            async with database.write() as tx:
                await tx.connection.execute(ending, [{"row": row} for row in range(rows)])
    async with database.write() as tx:
        assert await tx.connection.scalar(text("SELECT 1")) == 1
    await database.close()
    assert [record.message for record in caplog.records if record.exc_info] == []
