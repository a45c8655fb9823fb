from dataclasses import dataclass
from typing import Literal

SignUpMode = Literal["off", "open", "approval"]


@dataclass(frozen=True)
class SignUpConfig:
    """Who may sign up on this server. Without `domains`, any address may."""

    mode: SignUpMode = "off"
    domains: tuple[str, ...] = ()

    @property
    def is_on(self) -> bool:
        return self.mode != "off"
