"""The mail server, and who the mail is from."""

from dataclasses import dataclass, field
from ipaddress import ip_address


@dataclass(frozen=True, kw_only=True)
class MailConfig:
    """With `starts_with_tls` the connection is encrypted from its first byte, and otherwise by STARTTLS."""

    host: str
    port: int
    starts_with_tls: bool = False
    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    sender_address: str
    sender_name: str = ""
    public_url: str

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'smtps' if self.starts_with_tls else 'smtp'}://{host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
