from collections.abc import Mapping

import jinja2
from litestar import Response

from saltgate.admin_ui import formats
from saltgate.admin_ui.assets import asset_url, map_style_ids
from saltgate.admin_ui.forms.shared import distinct_labels
from saltgate.admin_ui.navigation import menu_for, tabs_for
from saltgate.admin_ui.paths import PREFIX, logo_url
from saltgate.admin_ui.tables import labelled
from saltgate.billing.accounts.brand import Brand
from saltgate.billing.prices.meters import unit_meters
from saltgate.billing.users.schemas import ROLE_NAMES

# The hash is that of no text at all: Plotly adds an empty <style>, and fills it from its script.
_POLICY = (
    "default-src 'none'; script-src 'self'; "
    "style-src 'self' 'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # an invitation's secret is in its URL
    "cache-control": "no-store",
}

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("saltgate.admin_ui"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(formats.FILTERS, labelled=labelled)
_templates.globals.update(
    zip=zip,
    asset=asset_url,
    map_style_ids=map_style_ids,
    prefix=PREFIX,
    brand=Brand(),
    logo_url=logo_url,
    role_names=ROLE_NAMES,
    menu_for=menu_for,
    tabs_for=tabs_for,
    distinct_labels=distinct_labels,
    unit_meters=unit_meters(),
    ttl_columns=formats.ttl_columns,
)


def render(template: str, status: int, context: Mapping[str, object]) -> Response[bytes]:
    html = _templates.get_template(template).render(context).encode(errors="replace")
    return Response(html, status_code=status, headers=_HEADERS, media_type="text/html")
