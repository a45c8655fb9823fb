"""The warning about a name that people would take for another's."""

import unicodedata

from sqlalchemy import Table, select

from saltgate.billing.core.store.transaction import Transaction


async def warn_of_namesake(tx: Transaction, table: Table, row_id: str, name: str) -> None:
    """Warn if another row of `table` has this name, whatever its case and spacing."""
    # The databases agree only on the case of ASCII, so they just narrow the search.
    letters = "%".join(one for one in name if one.isascii() and one.isalnum())
    similar = select(table.c.id, table.c.name).where(table.c.id != row_id, table.c.name.ilike(f"%{letters}%"))
    for other in await tx.connection.execute(similar.order_by(table.c.id)):
        if _plain(other.name) == _plain(name):
            noun = table.info["noun"]
            tx.warn("duplicate_name", f"There is already a {noun} called {other.name} ({other.id}).")
            return


def _plain(name: str) -> str:
    return "".join(unicodedata.normalize("NFC", name).casefold().split())
