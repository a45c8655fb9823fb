import pytest

from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.text import decode_text

WESTERN = ["", "port = 1", "modèle;1,25 €\r\n", 'x = "Müller"', '# coding: cp1252 <meta charset="cp1252"> é']
LONG = "plain\n" * 100_000 + "é\n"  # past where a detector stops by default


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("others", [(), ("Windows-1252",)])
def test_unicode_is_read_however_it_is_saved(encoding, others):
    for text in (*WESTERN, LONG, "name = '日本語 Привет 🧂'\n"):
        assert decode_text(text.encode(encoding), *others) == text


def test_a_code_page_is_read_only_where_it_is_named():
    for text in (*WESTERN[2:], LONG):
        assert decode_text(text.encode("cp1252"), "Windows-1252") == text
        with pytest.raises(InvalidInputError, match="not text in UTF-8 or UTF-16; save it as UTF-8"):
            decode_text(text.encode("cp1252"))


@pytest.mark.parametrize(
    "content",
    [
        b"%PDF\0\1",
        b"word " * 300 + b"\0",
        b"in no code page: \x81",
        "cut short: é€".encode()[:-1],
        "cut short".encode("utf-16")[:-1],
        b"UTF-8, and then\n" * 9 + "what PowerShell appended\n".encode("utf-16-le"),
    ],
    ids=range(6),
)
def test_what_is_damaged_or_no_text_is_refused(content):
    with pytest.raises(InvalidInputError, match="not text"):
        decode_text(content, "Windows-1252")
