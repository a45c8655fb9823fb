"""One-time codes: the second step of a sign-in, and turning them on and off."""

from saltgate.admin_ui.access import EVERYONE, OWNERS
from saltgate.admin_ui.forms.fields import Field
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.pages.account import CURRENT_PASSWORD, check_password
from saltgate.admin_ui.pages.sign_in import onward_of
from saltgate.admin_ui.pages.sign_in_settings import settings_path
from saltgate.admin_ui.visit import Page, Visit, form_view
from saltgate.billing.mail.service import operator_name
from saltgate.billing.users import codes, repository, service, sessions

_IS_CODE = {"autocomplete": "one-time-code", "autocapitalize": "none", "spellcheck": "false"}
_ANY_CODE = Field("code", "Code", "From your app, or a recovery code.", required=True, attributes=_IS_CODE)
_QR_SCALE = 4


@form_view("/sign-in/code", None)
async def second_step(visit: Visit) -> Page:
    async with visit.read() as tx:
        pending = await repository.find_pending_sign_in(tx, visit.browser.secret)
    if not pending and visit.posted is None:
        return visit.go("/sign-in", next=visit.query.get("next"))
    form = Form("Enter your one-time code", [_ANY_CODE], submit="Sign in")

    async def act() -> Page:
        gateway, browser = visit.gateway, visit.browser
        code = form.values["code"]
        browser.keep(
            await sessions.finish_sign_in(
                gateway.database, gateway.cipher, browser.secret, code, browser.client
            )
        )
        return visit.go(onward_of(visit))

    return await visit.submit(form, act, "sign_in.html")


@form_view("/account/codes/new", EVERYONE)
async def enrol(visit: Visit) -> Page:
    """The app's secret travels with the form, so nothing is stored until a code shows that the app has it."""
    import segno

    assert visit.signed_in
    session, posted = visit.signed_in.session, str((visit.posted or {}).get("app_secret"))
    secret = posted if codes.APP_SECRET.fullmatch(posted) and not visit.is_stale else codes.new_app_secret()
    async with visit.read() as tx:
        issuer = await operator_name(tx)
        is_enrolled = await codes.find_authenticator(tx, visit.user.id)
    if is_enrolled and visit.posted is None:
        return visit.go("/account", "One-time codes are on already.")
    code = Field("code", "Code", "The six digits that the app now shows.", required=True, attributes=_IS_CODE)
    has_password = session.method != "provider"
    fields = [code, CURRENT_PASSWORD] if has_password else [code]
    form = Form("Set up one-time codes", fields, submit="Turn on", back="/account")

    async def act() -> Page:
        if has_password:
            await check_password(visit, form.values["current"])
        async with visit.change() as tx:
            made = await codes.enrol(tx, visit.gateway.cipher, session, secret, form.values["code"])
        return _show_recovery_codes(visit, form, made, "Codes are on. Other browsers are signed out.")

    tenant = visit.signed_in.tenant
    label = f"{issuer[:30]} ({tenant.name[:30]})" if tenant else issuer[:30]
    qr = segno.make(codes.app_uri(secret, (visit.user.email or "")[:80], label), micro=False)
    picture = qr.svg_inline(scale=_QR_SCALE, light="#fff", title="QR code for your authenticator app")
    return await visit.submit(form, act, "codes_new.html", app_secret=secret, qr_code=picture)


@form_view("/account/codes/recovery", EVERYONE)
async def renew_recovery_codes(visit: Visit) -> Page:
    intro = "Your present recovery codes stop working."
    form = Form("New recovery codes", [_ANY_CODE], submit="Make new codes", back="/account", intro=intro)

    async def act() -> Page:
        gateway, code = visit.gateway, form.values["code"]
        async with codes.spending(gateway.database, gateway.cipher, visit.user, code) as (tx, _):
            made = await codes.renew_recovery_codes(tx, visit.user)
        return _show_recovery_codes(visit, form, made, "Your earlier recovery codes no longer work.")

    return await visit.submit(form, act)


@form_view("/account/codes/remove", EVERYONE)
async def turn_off(visit: Visit) -> Page:
    intro = "Your app and recovery codes stop working. If an owner requires codes, you then set up new ones."
    form = Form(
        "Turn off one-time codes",
        [_ANY_CODE],
        submit="Turn off",
        back="/account",
        intro=intro,
        is_dangerous=True,
    )

    async def act() -> Page:
        gateway, code = visit.gateway, form.values["code"]
        async with codes.spending(gateway.database, gateway.cipher, visit.user, code) as (tx, _):
            await codes.turn_off(tx, visit.user)
        return visit.go("/account", "Your one-time codes are off.")

    return await visit.submit(form, act)


@form_view("/users/{user_id}/reset-codes", OWNERS)
async def reset_codes(visit: Visit, user_id: str) -> Page:
    async with visit.read() as tx:
        user = await repository.get_user(tx, user_id, tenant_id=visit.own_tenant_id)
        account = await service.account_of(tx, user)
    form = Form(
        f"Reset the codes of {user.email}",
        submit="Reset codes",
        back=settings_path(user.tenant_id),
        intro=f"This ends the one-time codes, recovery codes and sessions of {account}. "
        "The next sign-in needs no code, so make sure who is asking.",
        is_dangerous=True,
    )
    done = f"The codes of {user.email} are reset, and its sessions have ended."
    return await visit.save(form, lambda tx: codes.reset_codes(tx, user.id), done)


def _show_recovery_codes(visit: Visit, form: Form, made: list[str], about: str) -> Page:
    return visit.show(
        "secret.html",
        form=form,
        title="Your recovery codes",
        about=f"{about} If you lose your app, each of these signs you in once.",
        secret="\n".join(made),
        advice="Store them safely now. They are not shown again.",
    )
