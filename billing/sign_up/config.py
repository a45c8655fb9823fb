import re
from dataclasses import dataclass
from typing import Literal

SignUpMode = Literal["off", "open", "approval"]

DOMAIN = re.compile(r"([a-z0-9]([a-z0-9-]{,61}[a-z0-9])?\.)+[a-z][a-z0-9-]{,61}[a-z0-9]")


@dataclass(frozen=True)
class SignUpConfig:
    """Who may sign up on this server. Without `domains`, any address may."""

    mode: SignUpMode = "off"
    domains: tuple[str, ...] = ()

    @property
    def is_on(self) -> bool:
        return self.mode != "off"
