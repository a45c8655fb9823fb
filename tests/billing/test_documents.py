import unicodedata

import pypdfium2
import pytest
from msgspec.structs import replace

from saltgate.billing.core.amounts import Amount
from saltgate.billing.invoices.credit_notes import create_credit_note
from saltgate.billing.invoices.documents.content import as_issued, credit_note_content, invoice_content
from saltgate.billing.invoices.documents.pdf import as_pdf
from saltgate.billing.invoices.documents.service import as_html
from saltgate.billing.invoices.settling import pay_invoice
from saltgate.billing.operations.settings import update_settings

pytestmark = pytest.mark.parametrize("new_database_url", ["sqlite"], indirect=True)


@pytest.fixture
async def invoice(books):
    await books.send(update_settings, seller={"name": "Inference AB", "tax_id": "SE5566"}, tax_name="VAT")
    caller = await books.caller(tax_percent=Amount(23), address="1 Main St\nSpringfield", tax_id="PL526")
    await books.post(books.record(caller, await books.price(), uncached=1_234_567_890, cache_read=10**7))
    [invoice] = await books.close("2027-02-01T01:00:00Z")
    return invoice


def pages_of(document):
    return [page.get_textpage().get_text_bounded() for page in pypdfium2.PdfDocument(as_pdf(document))]


async def test_both_formats_say_what_a_finance_team_looks_for(invoice):
    [page], html = pages_of(document := invoice_content(invoice)), as_html(document).decode()
    wanted = "INV-000001", "1 Feb 2027", "3 Mar 2027", "15 \N{EN DASH} 31 Jan 2027", "Inference AB", "SE5566"
    wanted += "Springfield", "PL526", "1,234,567,890", "1,234.57", "VAT 23%", "284.18 USD", "1,519.75 USD"
    assert [words for words in (*wanted, "9.00 USD") if words not in page or words not in html] == []


async def test_paying_changes_no_byte_as_issued_and_voiding_shows(books, invoice):
    paid = await books.send(pay_invoice, invoice.id)
    assert as_pdf(invoice_content(as_issued(paid))) == as_pdf(invoice_content(invoice))
    assert invoice_content(paid).totals[-1][1].startswith("0.00 ")
    assert "VOID" in pages_of(invoice_content(replace(invoice, status="void")))[0]


async def test_each_of_many_pages_has_the_headings_and_no_line_is_lost(invoice):
    lines = [replace(invoice.lines[0], description=f"model-{number}.") for number in range(120)]
    pages = pages_of(invoice_content(replace(invoice, lines=lines)))
    assert len(pages) > 3
    assert all(f"Page {number} of {len(pages)}" in page for number, page in enumerate(pages, 1))
    assert all("Per million" in page for page in pages if "model-" in page)
    assert all("".join(pages).count(line.description) == 1 for line in lines)


async def test_names_are_set_as_they_are_written_and_stay_text(invoice):
    names = {
        "株式会社さくら技研": "株式会社さくら技研",
        unicodedata.normalize("NFD", "Zażółć Gęślą Jaźń"): "Zażółć Gęślą Jaźń",
        "<script>**x**</script> {nb} \N{CRAB}": "<script>**x**</script> {nb} [U+1F980]",
    }
    for name, shown in names.items():
        document = invoice_content(replace(invoice, buyer=replace(invoice.buyer, name=name)))
        assert shown in pages_of(document)[0]
        assert b"<script>" not in as_html(document)


async def test_a_credit_note_names_its_invoice(books, invoice):
    note = await books.send(create_credit_note, invoice.id, reason="Outage on the 3rd", amount="123")
    [page] = pages_of(credit_note_content(note, invoice))
    assert [
        one for one in ("CN-000001", "INV-000001", "Outage on the 3rd", "23.00 USD") if one not in page
    ] == []
