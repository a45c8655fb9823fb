import click


@click.group()
def costs() -> None:
    """Set what members cost, and report margins."""
