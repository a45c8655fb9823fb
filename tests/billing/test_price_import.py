from datetime import UTC, datetime

import pytest

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.prices.importing.schemas import ImportOptions
from saltgate.billing.prices.importing.service import import_prices
from saltgate.billing.prices.importing.table import read_table
from saltgate.billing.prices.schemas import Price, Rates
from saltgate.billing.prices.tables import prices

pytestmark = pytest.mark.parametrize("new_database_url", ["sqlite"], indirect=True)

HEADER = "model,input,output,cache_read,cache_write_1h,currency,effective_from,min_cache_tokens"
PLAIN = f"{HEADER}\nmodèle,1.25,1200.5,0.001,2,EUR,2027-03-31,2048\n"
GERMAN = HEADER.replace(",", ";") + "\r\nmodèle;1,250 €;1.200,50 €;1E-03;2;EUR;31.03.2027;2.048\r\n"
SAVED = {
    "plain": PLAIN.encode(),
    "byte order mark": PLAIN.encode("utf-8-sig"),
    "old Mac": PLAIN.replace("\n", "\r").encode(),
    "Unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "German Excel": GERMAN.encode("cp1252"),
    "hint": f"sep=;\r\n{GERMAN}".encode(),
    "dressed up": (
        "Prices, 2027,,\n\n,Model,Input,Output,Cache Read,Cache write (1h),Currency,Effective from,"
        'Min cache tokens,Notes\n, modèle ,€1.25,"1,200.50",.001,="2",eur,3/31/2027 0:00,"2,048",new\n,,,\n'
    ).encode(),
}


@pytest.fixture
def load(books):
    def load(content, **options):
        table = read_table(content if isinstance(content, bytes) else content.encode())
        return books.do(import_prices, table, ImportOptions(**options))

    return load


@pytest.mark.parametrize("how", SAVED)
async def test_a_price_as_spreadsheets_save_it(books, load, how):
    await books.send(update_settings, timezone="Europe/Berlin")
    result = await load(SAVED[how])
    assert (result.errors, result.applied, len(result.warnings)) == ([], True, 1)
    [price] = await books.all(prices, Price)
    assert price.per_million == Rates(Amount("1.25"), Amount("1200.5"), Amount("0.001"), {"1h": Amount(2)})
    assert (price.model, price.currency, price.min_cache_tokens) == ("modèle", "EUR", 2048)
    assert price.effective_from == datetime(2027, 3, 30, 22, tzinfo=UTC)


async def test_every_error_is_named_with_its_row_and_nothing_is_stored(books, load):
    rows = {
        "good,1,2,3,,,,": None,
        "a,one,2,3,,,,": ("input", "not a rate"),
        "b,1,,3,,,,": ("output", "empty"),
        "c,1,2,-3,,,,": ("cache_read", "not negative"),
        "d,€1,2,3,,,,": ("input", "this price is in USD"),
        "e,1,2,3,,XYZ,,": ("currency", "ISO 4217"),
        "f,1,2,3,,,2020-01-01,": ("effective_from", "in the past"),
        "g,1,2,3,,,March 2027,": ("effective_from", "not a date"),
        "h,1,2,3,,,,1.5": ("min_cache_tokens", "whole number"),
        "i,1,5,2,3,,,,16": (None, "under no heading"),
        "Total,9,9,9,,,,": ("model", "sums up"),
        "good,4,5,6,,,,": (None, "Row 2 has the same"),
    }
    result = await load("\n".join([HEADER, *rows]))
    expected = [(number, *error) for number, error in enumerate(rows.values(), 2) if error]
    assert [(one.row, one.column) for one in result.errors] == [error[:2] for error in expected]
    assert all(error[2] in one.message for one, error in zip(result.errors, expected, strict=True))
    assert (result.applied, await books.all(prices, Price)) == (False, [])


async def test_what_is_in_doubt_takes_an_option(load):
    file = "model;input;output;cache_read;effective_from\nm;1.250;2;3;02/03/2027"
    assert [one.column for one in (await load(file)).errors] == ["input", "effective_from"]
    for decimal, order, rate, month in (("point", "dmy", "1.25", 3), ("comma", "mdy", "1250", 2)):
        [row] = (await load(file, decimal=decimal, date_order=order, dry_run=True)).prices
        assert (str(row.price.per_million.input), row.price.effective_from.month) == (rate, month)


async def test_a_dry_run_stores_nothing_and_a_file_can_be_imported_again(books, load):
    caller = await books.caller("JPY")
    file = "model,input,output,cache_read,tenant,effective_from\nm,1,2,3,,\nm,¥150,300,15,Acme,2027-01-16"
    assert (len((await load(file, dry_run=True)).prices), await books.all(prices, Price)) == (2, [])
    own = (await load(file)).prices[1].price
    assert (own.tenant_id, own.currency) == (caller.tenant.id, "JPY")
    books.advance(days=9)
    again = await load(file.replace("m,1,", "m,1.5,"))
    assert ([one.row for one in again.prices], again.unchanged_rows) == ([2], [3])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no header row"),
        (b"PK\x03\x04...", "workbook"),
        (b"model,input,output\nm,1,2", "lacks cache_read"),
        (b"model,input,output,cache_read,tenent\n", "no column 'tenent'"),
        (b"model,input,Input,output,cache_read\n", "twice"),
        (b'model,input,output,cache_read,notes\nm,1,2,3,"new\nn,1,2,3,', "Row 2 opens a quote"),
        (HEADER.encode(), "no prices"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_price_list_is_refused_with_the_cause(new_database_url, content, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read_table(content)
