"""The link that proves an address. Asking for one looks at no account, so it can give none away."""

from datetime import timedelta

from saltgate.billing.accounts.credentials import hash_secret
from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.mail.links import end_links, find_link
from saltgate.billing.mail.schemas import Letter, SingleUseLink
from saltgate.billing.mail.service import operator_name, queue_mail
from saltgate.billing.sign_up import letters
from saltgate.billing.sign_up.addresses import checked_address, mailbox_hash
from saltgate.billing.sign_up.config import SignUpConfig
from saltgate.billing.sign_up.schemas import SignUp
from saltgate.billing.sign_up.settings import lock_sign_ups, plans_to_pick_from
from saltgate.billing.sign_up.tables import sign_ups
from saltgate.billing.users.throttle import count_attempt

LINK_HOURS = 24
HOURLY_FROM_NETWORK, DAILY_FOR_MAILBOX, HOURLY_IN_ALL = 10, 5, 300  # the last bounds what is pending

_PURPOSE = "sign_up"
_HOUR, _DAY = timedelta(hours=1), timedelta(days=1)


async def request_link(tx: Transaction, config: SignUpConfig, typed: str, network: str) -> SignUp:
    """Mail a link to the address. If this raises, roll back, so that a refusal uses up nobody's allowance."""
    email = checked_address(typed, config.domains)
    await plans_to_pick_from(tx)
    mailbox = await mailbox_hash(tx, email)
    for subject, most, window, what in (
        (f"from {network}", HOURLY_FROM_NETWORK, _HOUR, "sign-ups from your network"),
        (f"for {mailbox.hex()}", DAILY_FOR_MAILBOX, _DAY, "links were sent to this address, so use one"),
        ("in all", HOURLY_IN_ALL, _HOUR, "people are signing up"),
    ):
        await count_attempt(tx, {hash_secret(f"sign-up {subject}"): most}, what, window)
    sign_up = SignUp(new_id("signup", tx.now), email, "unverified", tx.now, tx.now + LINK_HOURS * _HOUR)
    await tx.add(sign_ups, sign_up, mailbox_hash=mailbox)
    await send_link(tx, sign_up, letters.verification(await operator_name(tx), LINK_HOURS))
    return sign_up


async def send_link(tx: Transaction, sign_up: SignUp, letter: Letter) -> None:
    link = SingleUseLink(_PURPOSE, sign_up.id, sign_up.expires_at)
    await queue_mail(tx, "sign_up", sign_up.email, letter, link=link)


async def end_links_of(tx: Transaction, sign_up: SignUp) -> None:
    await end_links(tx, _PURPOSE, sign_up.id)


async def sign_up_with_link(tx: Transaction, token: str) -> SignUp:
    """Looking uses up no link, since mail scanners open each one before its reader does."""
    sign_up_id = await find_link(tx, _PURPOSE, token)
    if sign_up_id and (sign_up := await tx.first(sign_ups, SignUp, sign_ups.c.id == sign_up_id)):
        return sign_up
    raise NotFoundError("This link was used, has expired or was replaced. Sign in, or sign up again.")


async def use_link(tx: Transaction, config: SignUpConfig, token: str) -> SignUp:
    await lock_sign_ups(tx)
    sign_up = await sign_up_with_link(tx, token)
    if sign_up.status == "unverified":
        checked_address(sign_up.email, config.domains)  # the list may have changed since
    await end_links_of(tx, sign_up)
    return sign_up


def needs_approval(config: SignUpConfig, sign_up: SignUp) -> bool:
    return config.mode != "open" and sign_up.status != "approved"
