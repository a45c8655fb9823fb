import asyncio

import click

from saltgate.billing.core.clock import system_clock
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.mail import operating, service
from saltgate.billing.mail.composing import compose
from saltgate.billing.mail.schemas import Mail, MailStatus
from saltgate.billing.outbox.messages import DeliveryError
from saltgate.gateway.cli.integrations import checked_public_url, mail_config, mail_settings
from saltgate.gateway.cli.jobs import database_job, database_report, every_page
from saltgate.gateway.cli.settings import choice_of, config_option


@click.group()
def mail() -> None:
    """Try the mail server, and see what became of mails."""


@mail.command("test")
@click.argument("recipient")
@config_option
@mail_settings
def send_test(recipient: str, public_url: str | None, smtp_url: str | None, mail_from: str | None) -> None:
    """Send a mail now, with the settings of `saltgate serve`. It needs no server and no database."""
    from saltgate.billing.mail.smtp import SmtpClient  # the list of commands starts faster without it

    if (config := mail_config(smtp_url, mail_from, checked_public_url(public_url))) is None:
        raise click.UsageError("give --smtp-url and --public-url")
    address, letter = operating.Addressee(recipient).checked(), operating.TEST_LETTER
    test = service.new_mail(system_clock(), "test", address, letter)
    try:
        asyncio.run(SmtpClient(config).send(compose(config, test, letter, "Saltgate", None)))
    except (DeliveryError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"{config} has taken a mail from {config.sender_address} to {test.recipient}.")


@mail.command("list")
@click.option("--tenant", help="An id or a name.")
@click.option("--status", type=choice_of(MailStatus))
@database_report
async def list_mails(tx: Transaction, tenant_id: str | None, status: MailStatus | None) -> list[Mail]:
    """List the mails of the last 90 days, newest first."""
    return await every_page(lambda page: service.list_mails(tx, page, tenant_id=tenant_id, status=status))


@mail.command("retry")
@click.argument("mail_id")
@database_job
async def retry(tx: Transaction, mail_id: str) -> Mail:
    """Queue again a mail that was refused or has expired."""
    return await operating.retry_mail(tx, mail_id)
