import asyncio
import io
import shutil
import stat
from pathlib import Path

import pytest
from click.testing import CliRunner

from saltgate import migrations
from saltgate.billing.core.errors import InvalidInputError, StoreError
from saltgate.billing.core.store.columns import metadata
from saltgate.billing.metering.tables import usage_records
from saltgate.gateway.backups import tables
from saltgate.gateway.backups.file import BackupReader
from saltgate.gateway.cli import saltgate
from tests.support.commands import answer, said
from tests.support.databases import everything_in, execute, with_books
from tests.support.sweeps import databases_in_turn

SAMPLE = Path(__file__).with_name("sample.v1.backup")  # of schema revision 0009

LATER_REVISION = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "9000", "{head}"

def upgrade():
    op.add_column("tenants", sa.Column("motto", sa.Text))
    op.create_table(
        "a_notes",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("tenant_id", sa.Text, sa.ForeignKey("tenants.id")),
        sa.Column("day", sa.Date),
        sa.Column("share", sa.Float),
        sa.Column("body", sa.JSON),
    )
"""


@pytest.fixture
def restored(run, new_database_url):
    said(run(f"restore {SAMPLE} --database-url {(url := new_database_url())}"))
    return url


@pytest.fixture
def later_release(tmp_path, monkeypatch):
    shutil.copytree(migrations.FOLDER, folder := tmp_path / "migrations")
    (folder / "versions/9000.py").write_text(LATER_REVISION.format(head=migrations.revisions()[0]))
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "FOLDER", folder)
        yield patch


def test_a_backup_of_format_1_and_an_older_schema_restores_exactly(run, restored):
    assert "Records: 3. Differences: 0." in said(run(f"reconcile --database-url {restored}"))
    [tenant] = answer(run(f"tenants list --database-url {restored}"))
    assert (tenant["balance"], tenant["spent"]) == ("999999999989.999999999", "10.000020002")
    assert execute(restored, "SELECT count(*) FROM audit_events WHERE action = 'database.restore'") == [(1,)]


@databases_in_turn
@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])  # in this order, each gets the other's backup
def test_either_database_restores_into_either(run, restored, kind, postgres, tmp_path):
    execute(restored, "INSERT INTO workers (id) VALUES ('wrk_gone')")
    by_name = "SELECT id, 'end_user', '2027-01', 'ann', '0.1', 0.1 FROM tenants"
    execute(restored, f"INSERT INTO attributed_spending {by_name}")
    execute(restored, "CREATE TABLE their_own (id INTEGER)")
    assert "their_own is not Saltgate's" in said(run(f"backup books.backup --database-url {restored}"))
    with (tmp_path / "books.backup").open("rb") as file:
        assert BackupReader(file, "").manifest.columns.keys() >= metadata.tables.keys()
    target = postgres.new_database() if kind == "postgresql" else f"sqlite:///{tmp_path}/new.db"
    said(run(f"restore books.backup --database-url {target}"))
    before, after = everything_in(restored), everything_in(target)
    assert {name for name in before if before[name] != after[name]} == {
        "audit_events",
        "installation",
        "workers",
    }
    assert (after["workers"], set(before["audit_events"]) < set(after["audit_events"])) == ([], True)
    files = [tmp_path / "books.backup", *tmp_path.glob("new.db")]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}


def test_usage_that_arrives_during_a_backup_is_left_out_whole(run, restored, monkeypatch):
    async def prepare(books):
        caller, price = await books.caller(), await books.price()
        return books.record(caller, price, output=10**6)

    record, read = with_books(restored, prepare), tables.PortableTable.read

    async def read_after_usage(self, tx):
        if self.name == usage_records.name:
            await asyncio.to_thread(with_books, restored, lambda books: books.post(record))
        async for rows in read(self, tx):
            yield rows

    with monkeypatch.context() as patch:
        patch.setattr(tables.PortableTable, "read", read_after_usage)
        said(run(f"backup books.backup --database-url {restored}"))
    assert "Records: 4." in said(run(f"reconcile --database-url {restored}"))
    said(run("restore books.backup"))
    assert "Records: 3. Differences: 0." in said(run("reconcile"))


def test_a_later_release_covers_its_new_table_and_an_earlier_one_refuses_it(
    run, later_release, postgres, tmp_path
):
    first, second = postgres.new_database(), postgres.new_database()
    said(
        run(f"migrate --database-url {first}")
    )  # as a Helm job would have, to a later schema than the backup's
    said(run(f"restore {SAMPLE} --database-url {first}"))
    note = """'2027-01-01', 0.1, '{"n": 0.10000000000000000001}' FROM tenants"""
    for _ in range(2):
        execute(first, f"INSERT INTO a_notes (tenant_id, day, share, body) SELECT id, {note}")
    said(run(f"backup one.backup --database-url {first}"))
    said(run("restore one.backup"))
    said(run("backup two.backup"))
    said(run(f"restore two.backup --database-url {second}"))
    notes = "SELECT id, tenant_id, day, share, body::text FROM a_notes"
    assert execute(second, notes) == execute(first, notes) != []
    assert execute(second, "INSERT INTO a_notes DEFAULT VALUES RETURNING id") == [(3,)]
    later_release.undo()
    assert "format 9000, which this release does not know" in said(
        run("restore two.backup --data-dir new"), 1
    )
    assert not (tmp_path / "new").exists()


def test_a_database_with_data_is_never_overwritten(run, new_database_url):
    said(run(f"plans create Gold --database-url {(url := new_database_url())}"))
    before = everything_in(url)
    assert "already has data" in said(run(f"restore {SAMPLE} --database-url {url}"), 1)
    assert everything_in(url) == before


def test_any_cut_or_changed_byte_is_noticed():
    whole = SAMPLE.read_bytes()
    cut = (whole[:size] for size in range(len(whole)))
    changed = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
    for content in (*cut, *changed, whole + b"\n"):
        with pytest.raises(InvalidInputError):
            BackupReader(io.BytesIO(content), "it").check_the_rest()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-36], "is cut short"),
        (lambda content: content[:-40] + b"x" + content[-39:], "a checksum is wrong"),
        (lambda content: content.replace(b"backup 1", b"backup 2"), "has format 2, but this release reads 1"),
        (lambda content: content.replace(b"\n", b"\r\n"), "is not a file of `saltgate backup`"),
    ],
)
def test_a_bad_file_is_refused_before_a_database_is_made(run, tmp_path, damage, message):
    (tmp_path / "bad.backup").write_bytes(damage(SAMPLE.read_bytes()))
    assert message in said(run("restore bad.backup"), 1)
    assert not (tmp_path / "data").exists()


def test_a_pipe_that_breaks_off_changes_nothing(run, new_database_url):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    def restore(content):
        return CliRunner().invoke(saltgate, f"restore - --database-url {url}", input=Pipe(content))

    said(run(f"migrate --database-url {(url := new_database_url())}"))
    before = everything_in(url)
    assert "cut short" in said(restore(SAMPLE.read_bytes()[:-1]), 1)
    assert everything_in(url) == before
    said(restore(SAMPLE.read_bytes()))
    assert "Records: 3." in said(run(f"reconcile --database-url {url}"))


def test_a_failed_backup_leaves_the_last_one_and_no_other_file_is_replaced(run, tmp_path, monkeypatch):
    assert "there is no database at" in said(run("backup books.backup"), 1)
    assert list(tmp_path.iterdir()) == []
    said(run(f"restore {SAMPLE}"))
    assert "exists and is not a backup" in said(run("backup data/saltgate.db"), 1)
    assert "cannot write" in said(run("backup nowhere/books.backup"), 1)
    said(run("backup books.backup"))
    last = (tmp_path / "books.backup").read_bytes()

    def fail(_rows):
        raise StoreError("the connection was cut")

    monkeypatch.setattr(tables, "pack", fail)
    assert "the connection was cut" in said(run("backup books.backup"), 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["books.backup", "data"]
    assert (tmp_path / "books.backup").read_bytes() == last
