"""Mail on its way to a real SMTP server."""

import ssl
from datetime import timedelta

import pytest
from aiosmtpd.smtp import AuthResult
from sqlalchemy import select

from harness.programs import write_certificate
from saltgate.billing.core.clock import system_clock
from saltgate.billing.core.errors import ConflictError, NotFoundError
from saltgate.billing.core.store.columns import metadata
from saltgate.billing.mail.composing import compose
from saltgate.billing.mail.config import MailConfig
from saltgate.billing.mail.links import find_link, redeem_link
from saltgate.billing.mail.operating import retry_mail
from saltgate.billing.mail.schemas import Button, Letter, Mail, SingleUseLink
from saltgate.billing.mail.service import count_undelivered, delete_old_mails, new_mail, queue_mail
from saltgate.billing.mail.smtp import SmtpClient
from saltgate.billing.mail.tables import mails
from saltgate.billing.outbox.messages import DeliveryError
from tests.support.mail import PUBLIC_URL, link_in, running_mailbox, text_of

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
    async with books.database.read() as tx:
        stored = str([(await tx.connection.execute(select(one))).all() for one in metadata.tables.values()])
    assert [token for token in tokens if token in stored] == []
    assert await books.do(find_link, "another purpose", tokens[0]) is None
    assert await books.do(redeem_link, "verify", tokens[0]) == "subject"
    for token in tokens:
        with pytest.raises(NotFoundError):
            await books.do(redeem_link, "verify", token)


async def test_a_refusal_for_good_waits_for_the_operator_and_holds_up_no_other_mail(books, post):
    post.mailbox.unknown.add("gone@example.com")
    gone = await books.do(queue_mail, "test", "gone@example.com", LETTER)
    await books.do(queue_mail, "test", "here@example.com", LETTER)
    assert [one.recipients for one in await post.deliver()] == [["here@example.com"]]
    refused, sent = await books.all(mails, Mail)
    assert (refused.status, sent.status, await books.do(count_undelivered)) == ("refused", "sent", 1)
    assert refused.error.endswith("550 5.1.1 No such user")
    post.mailbox.unknown.clear()
    books.advance(days=6)
    assert await post.deliver() == []
    with pytest.raises(ConflictError, match="sent already"):
        await books.do(retry_mail, sent.id)
    await books.do(retry_mail, gone.id)
    assert [one.recipients for one in await post.deliver()] == [["gone@example.com"]]
    books.advance(days=100)
    await books.do(delete_old_mails)
    assert await books.all(mails, Mail) == []


async def test_a_link_that_expired_while_it_waited_is_not_sent(books, post):
    link = SingleUseLink("verify", "subject", books.now + timedelta(hours=1))
    await books.do(queue_mail, "test", "a@example.com", LETTER, link=link)
    books.advance(hours=1)
    assert await post.deliver() == []
    assert [one.status for one in await books.all(mails, Mail)] == ["expired"]


async def send(config, recipient="a@example.com", letter=LETTER, operator="Saltgate"):
    mail = new_mail(system_clock(), "test", recipient, letter)
    await SmtpClient(config).send(compose(config, mail, letter, operator, None))


@pytest.mark.parametrize(
    "text",
    ["<b>Å {{7*7}}\r\nBcc: x@example.com\r\n.\r\n", '<b>=?utf-8?q?=0D=0ABcc:_x@example.com?= ", <y@z>'],
)
async def test_text_stays_text_in_headers_and_bodies(mailbox, text):
    await send(mailbox.config(), "a(b):c@bücher.example", Letter(text, [text], facts=[(text, text)]), text)
    [message] = mailbox.messages
    assert message.recipients == ['"a(b):c"@xn--bcher-kva.example']
    assert (message["bcc"], message["subject"].replace("= ?", "=?")) == (None, " ".join(text.split()))
    assert [one.addr_spec for one in message["from"].addresses] == ["billing@example.com"]
    assert text in text_of(message)
    assert "<b>" not in text_of(message, "html")


@pytest.mark.parametrize("starts_with_tls", [False, True])
async def test_a_password_goes_only_to_a_server_whose_certificate_is_trusted(
    tmp_path, monkeypatch, starts_with_tls
):
    certificate, key = write_certificate(tmp_path)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    seen = []

    def authenticate(_server, _session, _envelope, _mechanism, given):
        seen.append(given.password)
        return AuthResult(success=given.password == b"hunter2", handled=False)

    tls = {"ssl": context, "auth_require_tls": False} if starts_with_tls else {"tls_context": context}
    with running_mailbox(authenticator=authenticate, **tls) as mailbox:
        login = {"starts_with_tls": starts_with_tls, "username": "me"}
        with pytest.raises(DeliveryError, match="certificate"):
            await send(mailbox.config(**login, password="hunter2"))
        assert seen == []
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with pytest.raises(DeliveryError, match="535") as wrong:
            await send(mailbox.config(**login, password="wrong"))
        assert type(wrong.value) is DeliveryError  # the mail waits for the operator to mend it
        await send(mailbox.config(**login, password="hunter2"))
        assert len(mailbox.messages) == 1


async def test_a_password_is_not_sent_in_the_clear_to_another_host(mailbox, monkeypatch):
    assert mailbox.config().is_loopback
    assert not mailbox.config(host="mail.example.com").is_loopback
    monkeypatch.setattr(MailConfig, "is_loopback", False)
    with pytest.raises(DeliveryError, match="offers no STARTTLS"):
        await send(mailbox.config(username="me", password="hunter2"))
