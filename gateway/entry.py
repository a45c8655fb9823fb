"""What the `saltgate` script calls. Each worker imports that script again, so this imports nothing itself."""


def main() -> None:
    from saltgate.gateway.cli import saltgate

    saltgate()
