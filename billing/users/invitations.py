"""Mails a user the link with which to choose a password, or to sign in through a required provider."""

from datetime import timedelta

from saltgate.billing.core.errors import TooManyAttemptsError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.mail.schemas import Button, Letter, SingleUseLink
from saltgate.billing.mail.service import count_mails, operator_name, queue_mail
from saltgate.billing.users.schemas import User

INVITATION = "invitation"

_FROM_TENANT_IN_A_DAY, _TO_ADDRESS_IN_A_DAY = 20, 3


async def mail_invitation(tx: Transaction, user: User, account: str) -> None:
    """The subject has nothing that a tenant wrote, since any address can be invited."""
    assert user.email
    assert user.link_expires_at
    operator, days = await operator_name(tx), (user.link_expires_at - tx.now).days
    letter = Letter(
        f"Choose a new password for {operator}" if user.joined_at else f"You are invited to {operator}",
        [f"This link is for {account}."],
        Button("Choose a password", "/join"),
        footnote=f"The link works once, for {days} days. If you did not expect it, ignore this mail.",
    )
    link = SingleUseLink(INVITATION, user.id, user.link_expires_at)
    await queue_mail(tx, INVITATION, user.email, letter, tenant_id=user.tenant_id, link=link)


async def mail_provider_invitation(tx: Transaction, user: User, account: str) -> None:
    """For where passwords are off, so that a link to choose one would lead nowhere."""
    assert user.email
    letter = Letter(
        f"You are invited to {await operator_name(tx)}",
        [f"There is an account for {account}. It needs no password."],
        Button("Sign in through your company", "/sign-in/provider"),
    )
    await queue_mail(tx, INVITATION, user.email, letter, tenant_id=user.tenant_id)


async def check_may_invite(tx: Transaction, user: User) -> None:
    """Keep a tenant from using invitations to send spam. Removing a user does not take its mails back."""
    for recipient, most in (None, _FROM_TENANT_IN_A_DAY), (user.email, _TO_ADDRESS_IN_A_DAY):
        since = tx.now - timedelta(days=1)
        if await count_mails(tx, INVITATION, since, recipient=recipient, tenant_id=user.tenant_id) >= most:
            whom = f" to {recipient}" if recipient else ""
            raise TooManyAttemptsError(
                f"At most {most} links can be mailed{whom} in 24 hours. Try again later."
            )
