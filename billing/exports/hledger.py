"""The journal as plain text, in the format of hledger."""

import unicodedata
from functools import lru_cache
from itertools import groupby

from saltgate.billing.accounting.journal import Posting
from saltgate.billing.exports.schemas import Rows

# In a description, a semicolon starts a comment, which can hold tags, and a bar ends the payee.
_SYNTAX = str.maketrans(";|", ",/")


class HledgerWriter:
    """Writes rows of `Posting`. Text that somebody typed goes only into descriptions."""

    def __init__(self) -> None:
        self._unwritten = b"decimal-mark .\n"

    def write(self, rows: Rows) -> bytes:
        transactions = groupby((Posting(*row) for row in rows), lambda one: one.transaction_id)
        return self.finish() + "".join(_transaction(list(postings)) for _, postings in transactions).encode()

    def finish(self) -> bytes:
        unwritten, self._unwritten = self._unwritten, b""
        return unwritten


def _transaction(postings: list[Posting]) -> str:
    first = postings[0]
    note = f"{first.kind.replace('_', ' ').capitalize()} {_inert(first.reference or '')}".rstrip()
    # With the status and the code in place, a name that begins with * or ( is read as neither.
    heading = f"{first.date} * ({first.transaction_id}) {_inert(first.tenant_name)} | {note}"
    lines = "".join(f"    {one.account:<64}  {one.amount} {one.currency}\n" for one in postings)
    return f"\n{heading}  ; tenant:{first.tenant_id}\n{lines}"


@lru_cache(maxsize=4096)
def _inert(text: str) -> str:
    plain = "".join(" " if unicodedata.category(one) == "Cc" else one for one in text)
    return " ".join(plain.translate(_SYNTAX).split())
