import click


@click.group("import")
def import_from() -> None:
    """Bring in the models, tenants and keys of another gateway."""
