"""Signing in through an OpenID provider."""

from urllib.parse import urlsplit

from saltgate.admin_ui.forms.fields import Choice, Email
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.pages.sign_in import onward_of, own_page
from saltgate.admin_ui.paths import PREFIX
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.users.oidc.domains import providers_for
from saltgate.billing.users.oidc.flow import ProviderSignIn
from saltgate.billing.users.service import place_of

_TITLE = "Sign in through your company"
_EMAIL = Email("email", "Work email", required=True, attributes={"autocomplete": "username"})


@form_view("/sign-in/provider", None)
async def leave_for_provider(visit: Visit) -> Page:
    """It answers with a page that moves on, since browsers let no form of ours end on another site."""
    form = Form(_TITLE, [_EMAIL], submit="Continue")

    async def act() -> Page:
        flow, email = _flow(visit), form.values["email"]
        async with visit.read() as tx:
            found = await providers_for(tx, email)
            places = {one.id: await place_of(tx, one.tenant_id) for one in found}
        match [one for one in found if one.id == (visit.posted or {}).get("provider")] or found:
            case []:
                raise InvalidInputError("No provider is set up for this address's domain.", param="email")
            case [provider]:
                url = await flow.begin(provider, email, f"{PREFIX}{onward_of(visit)}")
                return visit.show("leaving.html", url=url, host=urlsplit(url).hostname)
        fields = [_EMAIL, Choice("provider", "Sign in to", options=places, required=True)]
        return visit.show("sign_in.html", form=Form(_TITLE, fields, submit="Continue", initial=form.values))

    return await visit.submit(form, act, "sign_in.html")


@view("/sign-in/callback/{place}", None)
async def return_from_provider(visit: Visit, place: str) -> Page:
    state, code = visit.query.get("state", ""), visit.query.get("code", "")
    signed_in, onward = await _flow(visit).finish(place, state, code)
    visit.browser.keep(signed_in)
    return visit.go(own_page(onward))


def _flow(visit: Visit) -> ProviderSignIn:
    gateway, browser = visit.gateway, visit.browser
    if not gateway.public_url:
        raise ConflictError("A provider needs the server's --public-url, which the operator has not set.")
    return ProviderSignIn(
        gateway.database,
        gateway.cipher,
        gateway.public_url,
        gateway.allowed_private_networks,
        browser.secret,
        browser.client,
    )
