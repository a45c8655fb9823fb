from pathlib import Path

from tests.support.books import rows_of
from tests.support.commands import answer, said
from tests.support.hledger import Hledger


def test_the_commands_report_on_the_books_and_export_them(run, missing):
    tenant_id = answer(run("tenants create Acme --currency EUR"))["id"]
    for line in (
        "tenants create Other",
        "tenants credit Acme 12.50 --reference a",
        "tenants credit Other 1 --reference b",
    ):
        answer(run(line))
    summary = answer(run("accounting summary --tenant Acme"))
    assert [(one["paid"], one["closing_balance"]) for one in summary["totals"]] == [("12.5", "-12.5")]
    assert [one["unused_credit"] for one in answer(run("accounting balances --currency EUR"))["data"]] == [
        "12.5"
    ]
    assert answer(run("accounting balances --to 2020-01-01"))["data"] == []
    assert answer(run("accounting ageing"))["data"] == []

    def exported(line, column):
        return [row[column] for row in rows_of(said(run(f"export {line}")).encode(), "csv")]

    assert exported(f"summary --month {summary['month']}", "paid") == ["12.5", "1"]
    assert exported("balances --tenant Other", "customer_credit") == ["1"]
    assert exported("payments --kind credit --method manual --currency USD", "reference") == ["b"]
    assert exported("movements --figure paid --from 2020-01-01", "amount") == ["12.5", "1"]
    for line in ("ageing", "receivables --age over_90", "usage --model m --key key_1"):
        assert exported(line, "tenant_id") == []
    said(run("export journal --tenant Acme -o books.journal"))
    assert Hledger(missing).balances(Path("books.journal").read_bytes()) == {
        (summary["month"], "assets:cash", "EUR"): 12.5,
        (summary["month"], f"liabilities:customer_credit:{tenant_id}", "EUR"): -12.5,
    }
    assert "or give --format" in said(run("export summary -o books.journal"), 2)
    assert "either a month or dates" in said(run("export journal --month 2027-01 --to 2027-01-09"), 1)
