"""The `saltgate` command."""

from saltgate.gateway.cli.main import saltgate

__all__ = ["saltgate"]
