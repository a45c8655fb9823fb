"""The single-use links in mails.

A token is made when its mail is sent, and only its hash is stored. Each try makes another and all of them
work, since a try that seemed to fail may have arrived.
"""

from sqlalchemy import select

from saltgate.billing.accounts.credentials import hash_secret, new_secret
from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.mail.tables import mail_tokens, mails

DEAD_LINK = "This link was used, has expired or was replaced. Ask for a new one."


async def new_token(tx: Transaction, mail_id: str) -> str:
    token = new_secret("")
    await tx.connection.execute(mail_tokens.insert().values(token_hash=hash_secret(token), mail_id=mail_id))
    return token


async def find_link(tx: Transaction, purpose: str, token: str) -> str | None:
    """The subject of the link with this token, if it still works. Looking does not use it up."""
    its = mail_tokens.c.token_hash == hash_secret(token), mails.c.link_purpose == purpose
    query = select(mails.c.link_subject).join(mail_tokens).where(*its, mails.c.expires_at > tx.now)
    subject: str | None = await tx.connection.scalar(query)
    return subject


async def redeem_link(tx: Transaction, purpose: str, token: str) -> str:
    """Return a link's subject, and end all its links. Of two that do this at once, one is refused."""
    subject = await find_link(tx, purpose, token)
    if subject is None or not await end_links(tx, purpose, subject):
        raise NotFoundError(DEAD_LINK)
    return subject


async def end_links(tx: Transaction, purpose: str, subject: str) -> int:
    """End the subject's links, and return their number. A mail that has not left with one never does."""
    its = mails.c.link_purpose == purpose, mails.c.link_subject == subject
    return await tx.update(mails, *its, link_subject=None)
