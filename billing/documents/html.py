import jinja2

from billing.documents.sheet import Sheet

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("billing.documents", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def as_html(sheet: Sheet) -> bytes:
    """One file, with no scripts and nothing to fetch."""
    return _TEMPLATES.get_template("sheet.html").render(sheet=sheet).encode()
