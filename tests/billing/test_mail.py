from datetime import timedelta

import pytest

from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.mail.links import find_link, redeem_link
from saltgate.billing.mail.schemas import Button, Letter, Mail, SingleUseLink
from saltgate.billing.mail.service import queue_mail
from saltgate.billing.mail.tables import mails
from tests.support.mail import PUBLIC_URL, link_in

LETTER = Letter("Hello", ["First.", "Second."], Button("Open", "/verify"), [("Total", "1.00 USD")], "Small.")


async def test_a_passing_refusal_is_tried_again_as_the_same_message_whose_links_work_once(books, post):
    link = SingleUseLink("verify", "subject", books.now + timedelta(hours=1))
    await books.do(queue_mail, "test", "a@example.com", LETTER, link=link)
    post.mailbox.answers.append("451 Try later")
    assert await post.deliver() == []
    [mail] = await books.all(mails, Mail)
    assert (mail.status, mail.error) == ("queued", f"{post.mailbox.url} answered 451 Try later")
    books.advance(seconds=5)
    assert len(await post.deliver()) == 1
    first, second = post.mailbox.attempts
    assert first["message-id"] == second["message-id"] == f"<{mail.id}@example.com>"
    tokens = [link_in(one).removeprefix(f"{PUBLIC_URL}/console/verify/") for one in (first, second)]
    assert await books.do(find_link, "another purpose", tokens[0]) is None
    assert await books.do(redeem_link, "verify", tokens[0]) == "subject"
    for token in tokens:
        with pytest.raises(NotFoundError):
            await books.do(redeem_link, "verify", token)
