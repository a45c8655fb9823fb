"""The addresses that may sign up, and which of them lead to one mailbox."""

import hmac
import re
from collections.abc import Sequence

from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.installation import salt_secret
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.core.urls import DOMAIN

_LONGEST = 200
# Quotes, comments and routes are left out: each would give one mailbox any number of spellings.
_LOCAL_PART = re.compile(r"[a-z0-9_'&+-]+(\.[a-z0-9_'&+-]+)*")
_GMAIL = "gmail.com", "googlemail.com"


def checked_address(typed: str, domains: Sequence[str]) -> str:
    """The address in lower case, if it is a plain one, and at one of the `domains` if there are any."""
    address = typed.strip().lower()
    local_part, _, domain = address.rpartition("@")
    is_plain = typed.strip().isascii() and len(address) <= _LONGEST and _LOCAL_PART.fullmatch(local_part)
    if not (is_plain and DOMAIN.fullmatch(domain)):
        raise InvalidInputError.of("email", "must be one address such as ada@example.com, without accents.")
    if domains and domain not in domains:
        # They are not listed, since they may be the operator's customers.
        raise InvalidInputError(f"Addresses at {domain} cannot sign up here.", param="email")
    return address


async def mailbox_hash(tx: Transaction, address: str) -> bytes:
    """A keyed hash that a checked address shares with its other spellings: `+tags`, and Gmail's dots."""
    local_part, _, domain = address.rpartition("@")
    name = local_part.partition("+")[0]
    mailbox = f"{name.replace('.', '')}@{_GMAIL[0]}" if domain in _GMAIL else f"{name}@{domain}"
    return hmac.digest(await salt_secret(tx), f"mailbox {mailbox}".encode(), "sha256")
