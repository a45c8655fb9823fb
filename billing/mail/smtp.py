"""Hands a message to the mail server."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from email.message import EmailMessage
from functools import cached_property

import aiosmtplib

from saltgate.billing.mail.config import MailConfig
from saltgate.billing.outbox.messages import DeliveryError

_ANSWER_SECONDS = 30
_MOST_ERROR_CHARACTERS = 500
_SIGN_IN_FIRST = 530


class UndeliverableError(DeliveryError):
    """This mail is refused for good, for its recipient or its content."""


class SmtpClient:
    """Raises `DeliveryError` for what may pass or the operator can mend, such as a wrong password."""

    def __init__(self, config: MailConfig) -> None:
        self._config = config

    async def check(self) -> bool:
        """Connect and sign in, send nothing, and return whether the connection was encrypted."""
        async with self._session() as smtp:
            return smtp.get_transport_info("sslcontext") is not None

    async def send(self, message: EmailMessage) -> None:
        sender, recipient = (message[name].addresses[0].addr_spec for name in ("From", "To"))
        async with self._session() as smtp:
            try:
                await smtp.send_message(message, sender=sender, recipients=[recipient])
            except aiosmtplib.SMTPRecipientsRefused as error:
                raise self._refusal(error.recipients[0]) from None
            except aiosmtplib.SMTPDataError as error:
                raise self._refusal(error) from None
            except aiosmtplib.SMTPNotSupported:
                raise UndeliverableError("the mail server takes only addresses in ASCII") from None

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[aiosmtplib.SMTP]:
        config = self._config
        smtp = aiosmtplib.SMTP(
            hostname=config.host,
            port=config.port,
            local_hostname=socket.gethostname(),
            use_tls=config.starts_with_tls,
            start_tls=False if config.starts_with_tls else None,  # `None` is where it is offered
            tls_context=await asyncio.to_thread(lambda: self._tls),
            timeout=_ANSWER_SECONDS,
        )
        try:
            await smtp.connect()
            if config.username:
                if not (config.is_loopback or smtp.get_transport_info("sslcontext")):
                    raise DeliveryError(f"{config} offers no STARTTLS, so the password was not sent")
                await smtp.login(config.username, config.password or "")
            yield smtp
            with suppress(aiosmtplib.SMTPException, OSError):  # the mail has been taken
                await smtp.quit(timeout=2)
        except aiosmtplib.SMTPResponseException as error:
            raise DeliveryError(self._answer(error), refused=True) from None
        except (aiosmtplib.SMTPException, OSError) as error:
            raise DeliveryError(f"cannot use {config}: {error or type(error).__name__}") from None
        finally:
            smtp.close()

    def _refusal(self, error: aiosmtplib.SMTPResponseException) -> DeliveryError:
        is_for_good = error.code >= 500 and error.code != _SIGN_IN_FIRST
        return (UndeliverableError if is_for_good else DeliveryError)(self._answer(error), refused=True)

    def _answer(self, error: aiosmtplib.SMTPResponseException) -> str:
        printable = "".join(one if one.isprintable() else " " for one in error.message)
        text = printable.replace(self._config.password, "***") if self._config.password else printable
        return f"{self._config} answered {error.code} {text}"[:_MOST_ERROR_CHARACTERS]
