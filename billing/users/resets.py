"""Resetting a forgotten password by mail.

Asking only queues the address, and a worker looks for its accounts later. So neither the answer nor the time
that it takes tells whether there are any.
"""

from datetime import timedelta

from saltgate.billing.accounts.credentials import hash_secret
from saltgate.billing.core.errors import ConflictError, NotFoundError
from saltgate.billing.core.fields import checked_label, optional_email
from saltgate.billing.core.store.installation import next_revision, sends_mail
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.mail.links import DEAD_LINK, find_link, redeem_link
from saltgate.billing.mail.schemas import Button, Letter, SingleUseLink
from saltgate.billing.mail.service import count_mails, operator_name, queue_mail
from saltgate.billing.outbox.messages import enqueue
from saltgate.billing.users import repository, rules, throttle
from saltgate.billing.users.schemas import User
from saltgate.billing.users.service import RESET, account_of, set_password
from saltgate.billing.users.tables import users

RESET_LIFE = timedelta(hours=1)

_FROM_NETWORK = 10
# Counted over less than a link's life, so that whoever is refused another has one that still works.
_FOR_ACCOUNT, _COUNTED_OVER = 3, timedelta(minutes=45)


async def request_reset(tx: Transaction, email: str, network: str) -> None:
    if not await sends_mail(tx):
        raise ConflictError("This server sends no mail. Ask an owner to make you a link.")
    address = optional_email(checked_label(email, "email"), "email") or ""
    await throttle.count_attempt(tx, {hash_secret(f"reset {network}"): _FROM_NETWORK}, "links were asked for")
    await enqueue(tx, "password_reset", address.lower(), None)


async def mail_reset_links(tx: Transaction, email: str) -> None:
    """Queue a mail for each of the address's accounts that has a password. Earlier links go on working."""
    accounts = [one.user for one in await repository.accounts_of(tx, email)]
    if await count_mails(tx, RESET, tx.now - _COUNTED_OVER, recipient=email) >= _FOR_ACCOUNT * len(accounts):
        return
    for user in accounts:
        paragraphs = [f"Somebody asked to reset the password of {await account_of(tx, user)}."]
        if await rules.are_passwords_off(tx, user.tenant_id):  # an owner may still want one to fall back on
            paragraphs.append("For now no password works there. Choose 'Sign in through your company'.")
        letter = Letter(
            f"Reset your password for {await operator_name(tx)}",
            paragraphs,
            Button("Choose a new password", "/reset"),
            footnote="The link works once, for an hour. If it was not you who asked, your password is safe.",
        )
        link = SingleUseLink(RESET, user.id, tx.now + RESET_LIFE)
        await queue_mail(tx, RESET, email, letter, tenant_id=user.tenant_id, link=link)


async def user_to_reset(tx: Transaction, token: str) -> User:
    user_id = await find_link(tx, RESET, token)
    if user_id and (user := await tx.first(users, User, users.c.id == user_id)):
        return user
    raise NotFoundError(DEAD_LINK)


async def reset_password(tx: Transaction, token: str, password_hash: str) -> None:
    """It starts no session, so the user must still pass all that signing in asks for."""
    await next_revision(tx)
    user = await user_to_reset(tx, token)
    await redeem_link(tx, RESET, token)
    await set_password(tx, user, password_hash)
