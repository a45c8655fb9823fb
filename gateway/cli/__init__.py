"""The `saltgate` command."""

from gateway.cli.main import saltgate

__all__ = ["saltgate"]
