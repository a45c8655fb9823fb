import pytest

from harness.programs import wait_for
from saltgate.admin_ui.site import VIEWS
from tests.support.console import Visitor, crawl, invite, kind_of, new_user
from tests.support.server import MODEL, RATES, bearer
from tests.support.sweeps import only_on, sized
from tests.support.things import OF_A_MEMBER, filled, path_to, stored_model, things_of

MARKUP = """'"></textarea></title><blink>{{7*7}}"""
PUBLIC = {
    "/sign-in/code",
    "/sign-in/provider",
    "/sign-in/callback/{place}",
    "/sign-in",
    "/sign-up",
    "/sign-up/{token}",
    "/join/{token}",
    "/forgot-password",
    "/reset/{token}",
}
# Each role may open what the one before it may, and these. A new page fails here until it is placed.
READING = {
    "/tenants/{}/budgets",
    "/running",
    *(
        "/account/sessions/end-others",
        "/account/codes/new",
        "/account/codes/recovery",
        "/account/codes/remove",
    ),
    "/prices/discounts",
    *("/", "/usage", "/usage/export", "/export"),
    *("/requests", "/requests/{}", "/refusals", "/prices", "/connect", "/invoices"),
    *("/invoices/{}", "/invoices/{}/pdf", "/credit-notes/{}/pdf", "/tenants/{}", "/tenants/{}/keys"),
    *("/tenants/{}/balance", "/tenants/{}/cache", "/tenants/{}/users", "/tenants/{}/next-invoice"),
    *("/account", "/account/password", "/account/sessions/{}/end", "/sign-out"),
    *("/tenants/{}/alerts", "/tenants/{}/transcripts", "/tenants/{}/contract", "/payments", "/payments/{}"),
    *("/accounting", "/accounting/ageing", "/accounting/receivables", "/accounting/balances"),
    *("/accounting/movements", "/accounting/export"),
}
SIGN_IN = "", "/rules", "/provider", "/remove"
OWNING = {
    *(f"/tenants/{{}}/budgets/{end}" for end in ("default", "set", "{}/remove")),
    *(f"/tenants/{{}}/users/sign-in{end}" for end in (*SIGN_IN, "/prove")),
    "/users/{}/reset-codes",
    *(
        "/tenants/{}/keys/new",
        "/tenants/{}/keys/new-management",
        "/keys/{}/edit",
        "/keys/{}/rotate",
        "/keys/{}/revoke",
        "/keys/{}/restore",
        "/tenants/{}/cache/purge",
        "/tenants/{}/end-users/erase",
    ),
    *(
        "/tenants/{}/users/invite",
        "/users/{}/role",
        "/users/{}/link",
        "/users/{}/sign-out",
        "/users/{}/remove",
    ),
    *("/playground", "/playground/turns/{}", "/tenants/{}/chat", "/requests/{}/transcript"),
}
ALERTING = {
    *("/tenants/{}/alerts/new-mail", "/tenants/{}/alerts/new-webhook"),
    *(f"/alerts/{{}}/{end}" for end in ("edit", "test", "rotate", "delete")),
}
OF_A_MODEL = "edit", "drain", "resume", "retire", "reinstate", "delete", "engine", "upstreams/new"
OF_DATED = "end", "cancel-end", "withdraw"
CONSENTING = {"/tenants/{}/transcripts/retention"}  # which no operator may do for a tenant
OF_A_CARD = {f"/tenants/{{}}/{end}" for end in ("auto-top-up", "auto-top-up/off", "card", "card/remove")}
OF_TENANTS = {
    "read_only": READING,
    "billing": OF_A_CARD | ALERTING | {"/tenants/{}/top-up", "/tenants/{}/billing-details"},
    "owner": OWNING | CONSENTING,
}
OF_OPERATORS = {
    "read_only": READING
    | {"/tenants", "/cache", "/plans", "/prices/history", "/health", "/mail", "/audit", "/users", "/settings"}
    | {"/sign-ups"}
    | {"/models", "/models/{}", "/margins", "/margins/break-even", "/margins/costs", "/plans/{}/tenants"},
    "billing": ALERTING
    | {
        *(
            "/tenants/new",
            "/tenants/{}/edit",
            "/tenants/{}/credit",
            "/tenants/{}/promotion",
            "/tenants/{}/write-off",
            "/tenants/{}/top-up",
            "/tenants/{}/billing-details",
            "/tenants/{}/auto-top-up/stop",
        ),
        *(
            "/plans/new",
            "/plans/{}/edit",
            "/prices/new",
            "/prices/import",
            "/prices/discounts/new",
            *(f"/prices{of}/{{}}/{end}" for of in ("", "/discounts") for end in OF_DATED),
            "/settings/edit",
            "/mail/{}/retry",
            "/settings/brand",
            *(f"/sign-ups/{end}" for end in ("settings", "{}/approve", "{}/decline")),
        ),
        *(f"/{kind}/{{}}/reverse" for kind in ("payments", "credit-notes", "promotions")),
        *(
            "/plans/{}/correct",
            "/tenants/{}/commitments/new",
            "/commitments/{}/correct",
            "/commitments/{}/cancel",
        ),
        *("/tenants/{}/fixed-charges/new", "/fixed-charges/{}/end", "/fixed-charges/{}/withdraw"),
        *("/margins/costs/new", *(f"/margins/costs/{{}}/{end}" for end in OF_DATED)),
        *(
            "/invoices/new",
            *(
                f"/invoices/{{}}/{end}"
                for end in ("refresh", "purchase-order", "finalize", "discard", "pay", "credit", "void")
            ),
        ),
    },
    "owner": OWNING
    | {"/tenants/{}/limits", "/tenants/{}/suspend", "/tenants/{}/resume", "/users/invite", "/mail/test"}
    | {"/tenants/{}/users/sign-in/confirm", *(f"/users/sign-in{end}" for end in SIGN_IN)}
    | {"/models/new", *(f"/models/{{}}/{end}" for end in (*OF_A_MODEL, *OF_A_MEMBER))},
}
CLOSED = [view for view in VIEWS if view.path not in PUBLIC]


def ids_of(server, tenant):
    things = things_of(server, tenant)
    return things | {"session_id": things["user_id"].replace("user", "ses")}


def last_change(server):
    return server.admin("GET", "/audit").json()["data"][0]["id"]


@pytest.fixture(scope="module")
def theirs(server, _upstream):
    with stored_model(server, _upstream, member="rented-gpu") as model:
        yield ids_of(server, server.new_tenant(name="Theirs")) | model


# Owners open every page. On SQLite they do so in the test of markup too.
@pytest.mark.parametrize(
    ("new_database_url", "role"),
    [
        ("sqlite", "read_only"),
        ("sqlite", "billing"),
        *sized([], thorough=[("sqlite", "owner")]),
        ("postgresql", "owner"),
    ],
    indirect=["new_database_url"],
    scope="session",
)
@pytest.mark.parametrize("of_tenant", [False, True])
def test_a_role_is_refused_all_that_it_may_not_do_and_offered_none_of_it(server, theirs, role, of_tenant):
    table = OF_TENANTS if of_tenant else OF_OPERATORS
    allowed = set().union(*list(table.values())[: list(table).index(role) + 1])
    assert CONSENTING.union(OF_A_CARD, *OF_OPERATORS.values()) == {kind_of(view.path) for view in CLOSED}
    user = new_user(server, role, theirs["tenant_id"] if of_tenant else None)
    token, before = user.get("/account").fields, last_change(server)
    for view in CLOSED:
        path = path_to(view, theirs)
        if kind_of(path) not in allowed:
            assert {user.http.request(method, path, data=token).status_code for method in view.methods} == {
                403
            }, path
        elif "GET" in view.methods and view.path != "/export":
            assert user.http.get(path).status_code == 200, path
    assert last_change(server) == before
    assert {kind_of(link) for page in crawl(user).values() for link in page.links} <= allowed


@only_on("postgresql")
def test_nothing_opens_without_a_session_not_even_with_a_key(server, theirs):
    visitor = Visitor(server, **bearer(server.admin_key))
    token = visitor.get("/sign-in").fields
    for view in CLOSED:
        for method in view.methods:
            response = visitor.http.request(method, filled(view.path, theirs), data=token)
            is_sent_away = response.headers.get("location", "").startswith("/console/sign-in")
            assert is_sent_away or (response.status_code == 403 and "signed out" in response.text), view.path


def test_a_session_opens_no_route_of_the_api(server, owner):
    cookies = {"cookie": "; ".join(f"{name}={value}" for name, value in owner.http.cookies.items())}
    assert {
        server.http.get(path, headers=cookies).status_code for path in ("/admin/v1/tenants", "/v1/account")
    } == {401}


@only_on("postgresql")
def test_no_form_is_taken_without_its_token_or_from_another_site(server, owner, theirs):
    foreign, own = Visitor(server).get("/sign-in").fields, owner.get("/account").fields
    # This server takes no sign-ups and sends no mail. test_sign_up.py and test_mail.py send those
    # forms without their token.
    for view in (
        one for one in VIEWS if "POST" in one.methods and one.path.split("/")[1] not in ("sign-up", "reset")
    ):
        path = path_to(
            view, theirs | {"token": invite(server)["link"][-48:]} if "join" in view.path else theirs
        )
        before = last_change(server)
        for data, site in (
            ({}, "same-origin"),
            (foreign, "same-origin"),
            (own, "cross-site"),
            (own, "same-site"),
        ):
            assert owner.http.post(path, data=data, headers={"sec-fetch-site": site}).status_code == 403, path
        assert (last_change(server), owner.is_signed_in) == (before, True)


def test_a_portal_has_nothing_of_another_tenant_or_of_the_operator(server, owner, tenant, theirs):
    user = new_user(server, "owner", tenant.id)
    tenant.chat()
    draft = server.create("/invoices", tenant_id=tenant.id)["id"]
    token, before = user.get("/account").fields, last_change(server)
    for view in (view for view in CLOSED if kind_of(view.path) in set().union(*OF_TENANTS.values())):
        if "{" not in view.path:
            paths = [f"{view.path}?tenant_id={theirs['tenant_id']}"]
        else:
            paths = [
                filled(view.path, theirs),
                filled(view.path, theirs | {"user_id": owner.id, "invoice_id": draft}),
            ]
        for path in paths if "session" not in view.path else ():
            statuses = {user.http.request(method, path, data=token).status_code for method in view.methods}
            assert statuses == {204 if "/turns/" in path else 404}, path
    assert last_change(server) == before
    shown = "".join(page.html for page in crawl(user).values())
    shown += "".join(
        user.get("/export", dataset=dataset, format="csv").html for dataset in ("usage", "invoices")
    )
    assert [word for word in (*theirs.values(), "Theirs", draft, owner.email) if word in shown] == []


@pytest.fixture
def marked_up_model(server, upstream):
    listing = {"display_name": MARKUP, "description": MARKUP}
    with stored_model(
        server, upstream, f"{MARKUP} 2", MARKUP, aliases=[f"{MARKUP} 3"], listing=listing
    ) as model:
        yield model


@only_on("sqlite")
def test_markup_in_any_name_stays_text(server, owner, marked_up_model):
    plan = server.create("/plans", name=MARKUP, limits={"allowed_models": [MARKUP, MODEL]})
    named = dict.fromkeys(("name", "legal_name", "address", "tax_id"), MARKUP)
    tenant = server.new_tenant(plan_id=plan["id"], **named).with_new_key(name=MARKUP)
    server.create("/prices", model=MARKUP, tenant_id=tenant.id, per_million=RATES)
    server.create(f"/tenants/{tenant.id}/credits", amount="0.01", reference=MARKUP)
    ids = ids_of(server, tenant) | marked_up_model
    server.create(f"/invoices/{ids['invoice_id']}/credit-notes", reason=MARKUP)
    invite(server, "billing", tenant.id, email="\"'{{7*7}}@example.com")
    tenant.chat(model=MARKUP)
    wait_for(lambda: tenant.get("/account/refusals").json()["data"])
    paths = [path_to(view, ids) for view in CLOSED if "GET" in view.methods and "/pdf" not in view.path]
    for user in (owner, new_user(server, "owner", tenant.id)):
        pages = [
            user.get(path, **query)
            for path in paths
            for query in ({}, {"tenant_id": tenant.id, "q": MARKUP, "group_by": "key"})
        ]
        pages = [page for page in pages if "content-disposition" not in page.response.headers]
        assert [page.response.url for page in pages if "blink" in page.tags or page.status >= 500] == []
        assert sum(MARKUP in page.text for page in pages) > 25
