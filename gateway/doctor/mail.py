"""Checks the mail server, and the mails that it did not take."""

import asyncio
from collections.abc import Iterator

from saltgate.billing.mail.service import count_undelivered
from saltgate.billing.outbox.messages import DeliveryError
from saltgate.gateway.doctor.findings import Finding, Setup
from saltgate.gateway.store import run_job


def check_mail(setup: Setup) -> Iterator[Finding]:
    if (config := setup.config.mail) is None:
        return
    from saltgate.billing.mail.smtp import SmtpClient  # the list of commands loads this module

    try:
        is_encrypted = asyncio.run(SmtpClient(config).check())
    except DeliveryError as error:
        yield Finding("FAIL", "mail", f"{error}; check --smtp-url")
    else:
        if is_encrypted or config.is_loopback:
            yield Finding("ok", "mail", f"{config} answers; `saltgate mail test ADDRESS` sends a mail")
        else:
            yield Finding(
                "warn",
                "mail",
                f"{config} offers no STARTTLS, so links travel in the clear; use one that does",
            )
    if setup.is_migrated and (count := run_job(setup.config.database_url, count_undelivered)):
        yield Finding(
            "warn", "mail", f"{count:,} of the last week's mails have failed; see `saltgate mail list`"
        )
