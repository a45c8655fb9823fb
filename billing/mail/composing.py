"""Turns a letter into a message, in plain text and HTML."""

from email.headerregistry import Address
from email.message import EmailMessage
from email.policy import SMTP

import jinja2

from saltgate.billing.core.urls import CONSOLE_PREFIX
from saltgate.billing.mail.config import MailConfig
from saltgate.billing.mail.schemas import Letter, Mail

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("saltgate.billing.mail"),
    autoescape=jinja2.select_autoescape(),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def compose(config: MailConfig, mail: Mail, letter: Letter, operator: str, token: str | None) -> EmailMessage:
    """The message. Its id and date are the same on each try, so that a second copy is known for one."""
    sender = config.sender_name or operator
    message = EmailMessage(SMTP.clone(cte_type="7bit"))
    message["From"] = mailbox(config.sender_address, sender)
    message["To"] = mailbox(mail.recipient)
    message["Subject"] = _header_text(mail.subject)
    message["Date"] = mail.created_at
    message["Message-ID"] = f"<{mail.id}@{mailbox(config.sender_address).domain}>"
    message["Auto-Submitted"] = "auto-generated"
    url = letter.button and f"{config.public_url}{CONSOLE_PREFIX}{letter.button.path}"
    context = {"letter": letter, "sender": sender, "url": f"{url}/{token}" if token else url}
    message.set_content(_TEMPLATES.get_template("letter.txt").render(context))
    message.add_alternative(_TEMPLATES.get_template("letter.html").render(context), subtype="html")
    return message


def mailbox(address: str, name: str = "") -> Address:
    """Exactly this one mailbox, quoted where need be. Raises `ValueError` if mail cannot be sent to it."""
    user, _, domain = address.rpartition("@")
    domain = domain.encode("idna").decode()
    if "=?" in address or not domain.replace("-", "").replace(".", "").isalnum():
        raise ValueError(f"{address} is not an address that mail can be sent to")
    return Address(_header_text(name), user, domain)


def _header_text(text: str) -> str:
    """One line, in which nothing is an encoded word: that could spell a line break."""
    return " ".join(text.split()).replace("=?", "= ?")
