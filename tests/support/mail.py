"""A real SMTP server on loopback, which keeps what it is sent."""

import asyncio
import email
import email.policy
import re
import threading
from contextlib import contextmanager

from aiosmtpd.smtp import SMTP

from saltgate.billing.core.store.installation import record_mail_setup
from saltgate.billing.mail.config import MailConfig
from saltgate.billing.users.resets import request_reset

PUBLIC_URL = "https://llm.example.com"


def text_of(message, kind="plain"):
    return message.get_body([kind]).get_content()


def link_in(message):
    return re.search(r"^https?://\S+", text_of(message), re.MULTILINE)[0]


def token_in(message):
    return link_in(message).rpartition("/")[2]


class Mailbox:
    """`answers` are given to the next messages, which are then only `attempts`."""

    def __init__(self):
        self.port, self.messages, self.attempts, self.answers, self.unknown = 0, [], [], [], set()
        self._changed = threading.Condition()

    @property
    def url(self):
        return f"smtp://127.0.0.1:{self.port}"

    def config(self, **changes):
        usual = {"host": "127.0.0.1", "port": self.port, "sender_address": "billing@example.com"}
        return MailConfig(**usual | changes, public_url=PUBLIC_URL)

    def to(self, address, subject=""):
        return [one for one in self.messages if one.recipients == [address] and subject in one["subject"]]

    def wait_for(self, address, subject="", count=1, seconds=60):
        """The latest mail to the address with these words in its subject, once there are `count`."""
        with self._changed:
            came = self._changed.wait_for(lambda: len(self.to(address, subject)) >= count, seconds)
        assert came, [(one["to"], one["subject"]) for one in self.messages]
        return self.to(address, subject)[-1]

    async def handle_RCPT(self, _server, _session, envelope, address, _options):
        if address in self.unknown:
            return "550 5.1.1 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, _server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        message.recipients, message.session = envelope.rcpt_tos, session
        self.attempts.append(message)
        if self.answers:
            return self.answers.pop(0)
        with self._changed:
            self.messages.append(message)
            self._changed.notify_all()
        return "250 OK"


@contextmanager
def running_mailbox(ssl=None, **options):
    mailbox, loop = Mailbox(), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    listening = loop.create_server(
        lambda: SMTP(mailbox, hostname="mailbox", loop=loop, **options), "127.0.0.1", 0, ssl=ssl
    )
    server = asyncio.run_coroutine_threadsafe(listening, loop).result()
    mailbox.port = server.sockets[0].getsockname()[1]

    async def stop():
        server.close()
        for task in (sessions := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*sessions, return_exceptions=True)

    try:
        yield mailbox
    finally:
        asyncio.run_coroutine_threadsafe(stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Post:
    """The mail of some `books`, which is sent only by `deliver`."""

    def __init__(self, books, mailbox):
        self.books, self.mailbox = books, mailbox

    async def turn_on(self):
        await self.books.do(record_mail_setup, PUBLIC_URL, sends=True)
        return self

    async def reset_token(self, address):
        await self.books.do(request_reset, address, "network")
        [message] = await self.deliver()
        return token_in(message)

    async def deliver(self, **changes):
        """Sends what is due, and returns the messages that arrived."""
        from saltgate.billing.notices.service import dispatchers

        before = len(self.mailbox.messages)
        for dispatcher in dispatchers(self.books.database, self.mailbox.config(**changes)):
            await dispatcher.deliver_due()  # which queues mails
            await dispatcher.deliver_due()
        return self.mailbox.messages[before:]
