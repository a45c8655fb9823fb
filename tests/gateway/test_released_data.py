"""What a server of release 0.1.0 (commit 86bef87) left behind opens whole, and shows the same figures.

Each archive has that server's config, its tiny model and its data folder as a SIGKILL left it, with cache
files and one record in the spool. One has SQLite, and the other a dump by `pg_dump`. The server's clock was
set to November 2025. A postpaid tenant with a plan and tax, and a prepaid one with credit and a promotion,
each have usage in three tiers, leases and an invoice; one invoice has a credit note and a payment.

`expected.json` has what 0.1.0 answered when it was itself started again on that data.
"""

import json
import re
import tarfile
from pathlib import Path
from unittest.mock import ANY

import psycopg
import pytest

from harness.programs import wait_for
from tests.support.books import rows_of
from tests.support.commands import said
from tests.support.server import Server, bearer


@pytest.fixture
def store_options(new_database_url, tmp_path):
    """Unpacks the sample for this kind of database."""
    url = new_database_url()
    kind = url.partition(":")[0]
    with tarfile.open(Path(__file__).with_name(f"release-0.1.0.{kind}.tar.xz")) as archive:
        archive.extractall(tmp_path)
    if kind == "sqlite":
        return []
    with psycopg.connect(url) as connection:  # lines with a backslash are for psql
        connection.execute(re.sub(r"(?m)^\\.*$", "", (tmp_path / "dump.sql").read_text()))
    return ["--database-url", url]


# The fields that answers have gained since, and what they hold for this data.
ADDED = dict.fromkeys(
    ("member", "trace", "prompt_ms", "effective_until", "list_price_id", "discount_percent")
)
ADDED |= dict.fromkeys(("purchase_order", "x_PurchaseOrder", "waits_for", "reverses_id", "end_user", "tags"))
ADDED |= {"has_own_purchase_order": False, "revision": 1}
ADDED |= dict.fromkeys(("settlements", "settled_as", "invoice_period_start", "invoice_period_end"), ANY)


def with_added(old, found):
    """The old answer, with those of `ADDED` that the new one has."""
    if isinstance(old, dict):
        added = {name: ADDED[name] for name in found.keys() - old.keys()}
        return added | {name: with_added(value, found[name]) for name, value in old.items()}
    return [with_added(*pair) for pair in zip(old, found, strict=True)] if isinstance(old, list) else old


def assert_same(response, expected):
    """Documents to the byte, and data field by field. A table keeps its columns in their order."""
    match response.url.params.get("format") or response.url.path.rpartition("/")[2]:
        case "html":
            found, old = response.text, expected
        case "parquet":
            found = json.loads(json.dumps(rows_of(response.content, "parquet"), default=str))
            old = json.loads(expected)
        case "csv" | "focus":
            assert response.text.startswith(expected.splitlines()[0]), response.url
            found, old = (
                [{name: cell or None for name, cell in row.items()} for row in rows_of(text.encode(), "csv")]
                for text in (response.text, expected)
            )
        case "jsonl":
            found, old = rows_of(response.content, "jsonl"), rows_of(expected.encode(), "jsonl")
        case _:
            found, old = response.json(), json.loads(expected)
    assert found == with_added(old, found), response.url


def test_it_opens_whole_and_goes_on(store_options, tmp_path, run):
    expected = json.loads((tmp_path / "expected.json").read_text())
    reconcile = ["reconcile", *store_options]
    waiting, summary = said(run(reconcile), exit_code=1).splitlines()
    assert waiting.endswith("1 records wait for a server to replay them")
    assert summary == "Tenants: 3. Records: 14. Differences: 1."

    admin_key = expected["admin_key"]
    with Server(
        tmp_path, *store_options, env={"SALTGATE_ADMIN_KEY": admin_key}, admin_key=admin_key
    ) as server:
        [spooled] = wait_for(lambda: server.admin("GET", "/requests").json()["data"][:-14])
        assert said(run(reconcile)) == expected["reconcile"] == "Tenants: 3. Records: 15. Differences: 0.\n"
        leases = json.loads(expected["answers"].pop("/cache/leases"))["data"]
        lasting = [one for one in leases if one["ttl"] != "5m"]  # these are for a hundred years
        assert (server.admin("GET", "/cache/leases").json()["data"], len(lasting)) == (lasting, 2)
        path = f"/tenants/{spooled['tenant_id']}/ledger"
        replayed, *older = json.loads(expected["answers"].pop(path))["data"]
        ledger = server.admin("GET", path).json()["data"]
        made_now = {name: ledger[0][name] for name in ("id", "created_at")}  # by the spool's replay
        assert ledger == [replayed | made_now, *older]
        log = server.admin("GET", "/audit").json()["data"]
        words = {(one["title"], one["target_name"], change) for one in log for change in one["changes"]}
        assert words >= {
            ("Payment recorded", "INV-000001", "Amount 0.15 EUR"),
            ("Tenant created", "Postpaid GmbH", "Plan Team"),
            ("Plan created", "Team", "Monthly fee 30.00 EUR"),
        }
        for path, answer in expected["answers"].items():
            assert_same(server.admin("GET", path + "?as_issued=true" * path.endswith("/html")), answer)
        settled = [
            (one["amount_remaining"], [(part["kind"], part["amount"]) for part in one["settlements"]])
            for one in server.admin("GET", "/invoices").json()["data"][-2:]
        ]
        assert settled == [
            ("0", [("credit", "0.37")]),
            ("0.14", [("credit_note", "0.1"), ("payment", "0.15")]),
        ]

        # The old key still works, its lease is read, and the engine finds the old blocks on disk.
        reply = server.http.post(
            "/v1/messages", json=expected["leased_request"], headers=bearer(expected["tenant_key"])
        ).json()
        assert {name: reply[name] for name in ("usage", "saltgate")} == expected["leased_reply"]
        assert reply["saltgate"]["cache"]["reused_tokens"] == reply["usage"]["cache_read_input_tokens"] == 48
        assert said(run(reconcile)) == "Tenants: 3. Records: 16. Differences: 0.\n"
    assert "Traceback" not in server.output
