import re
import subprocess
import sys
from functools import partial
from itertools import product
from typing import get_args

import pytest
from litestar import get
from litestar.testing import TestClient

from saltgate.billing.accounts.audit import Action
from saltgate.billing.pools.schemas import StoredPool
from saltgate.billing.pools.service import configure_pool
from saltgate.gateway.app import create_app
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.services import Services
from saltgate.gateway.store import migrate, run_job
from tests.support.server import MODEL, RATES, bearer
from tests.support.sweeps import only_on
from tests.support.things import FAR_OFF, filled, new_invoice, things_of
from tests.support.transcripts import set_retention, transcript_of

PUBLIC = ("/health/live", "/health/ready", "/metrics", "/openapi.json")
TO_THE_CONSOLE = "/"
ACCOUNT = "/v1/account"
# Each change that a tenant's key can ask for, with a body that it takes. A new one fails until it is placed.
MANAGEMENT_CHANGES = {
    "POST /keys": {},
    "PATCH /keys/{key_id:str}": {"name": "renamed"},
    "POST /keys/{key_id:str}/rotate": {},
    "DELETE /keys/{key_id:str}": None,
    "POST /alert-rules": {"emails": ["nobody@example.com"], "on_invoices": True},
    "PATCH /alert-rules/{rule_id:str}": {"name": "renamed"},
    "POST /alert-rules/{rule_id:str}/rotate": None,
    "POST /alert-rules/{rule_id:str}/test": None,
    "DELETE /alert-rules/{rule_id:str}": None,
    "PUT /auto-top-up": {"threshold": "5", "amount": "10", "monthly_cap": "100"},
    "DELETE /auto-top-up": None,
    "POST /card": {"success_url": "https://example.com/done"},
    "DELETE /card": None,
    "PATCH /end-user-budgets/default": {"allow_no_end_user": True},
    "POST /end-user-budgets": {"end_user": "bob", "monthly_budget": "1"},
    "DELETE /end-user-budgets/{budget_id:str}": None,
    "POST /end-users/erase": {"end_user": "ann"},
}
CHANGES = MANAGEMENT_CHANGES | {
    "DELETE /cache": None,
    "PUT /transcripts/retention": {"hours": 1},
    "POST /top-ups": {"amount": "10", "success_url": "https://example.com/done"},
}


@pytest.fixture
def app(tmp_path):
    migrate(url := f"sqlite:///{tmp_path}/saltgate.db")
    return create_app(Services(GatewayConfig(database_url=url, data_dir=tmp_path), "test", {}))


@pytest.fixture
def routes(app):
    """Every method and path of the API that is not public, from the app's own table."""
    found = [
        (
            method,
            route.path.replace("{dataset:str}", dataset).replace("/domains/{name:str}", "/domains/a.example"),
        )
        for route in app.routes
        for method in route.methods
        for dataset in (["usage", "invoices"] if "{dataset:" in route.path else [""])
    ]
    return [
        (method, path)
        for method, path in found
        if path not in (*PUBLIC, TO_THE_CONSOLE) and not path.startswith(("/openapi.json/", "/console"))
    ]


@pytest.fixture
def replica(server):
    """Only in the database, as this server has no Ray."""
    pool = StoredPool("pooled", {}, {})
    run_job(server.store_options[-1], lambda tx: configure_pool(tx, pool), "test")
    return {"replica_id": server.create("/replicas", model=pool.id)["id"]}


@only_on("postgresql")
def test_every_route_refuses_no_key_and_the_wrong_kind_of_key(routes, server, tenant, replica):
    assert len(routes) > 60
    things = things_of(server, tenant) | replica | {"model": MODEL, "name": MODEL}
    for method, path in ((method, filled(path, things)) for method, path in routes):
        wrong_kind = tenant.secret if path.startswith("/admin") else server.admin_key
        refused = 403 if path.startswith("/model") else 401  # as Bedrock has it
        wrong = [
            bearer("sk-sg-guess"),
            bearer(wrong_kind),
            {"x-api-key": wrong_kind},
            {"authorization": "Bearer"},
        ]
        for headers in ({}, *wrong):
            assert server.http.request(method, path, headers=headers).status_code == refused, (method, path)
        for host in ("x/health/live?", "[", "a b"):
            assert server.http.request(method, path, headers={"host": host}).status_code in (400, refused)


def takes(method, pattern, *, management):
    """Whether a tenant's route takes this kind of key."""
    if not pattern.startswith(ACCOUNT):
        return not management
    route = f"{method} {pattern.removeprefix(ACCOUNT)}"
    return management or not (route in MANAGEMENT_CHANGES or route.startswith("GET /alert-"))


def test_every_change_to_an_account_is_known_to_these_tests(routes):
    found = {
        f"{method} {path.removeprefix(ACCOUNT)}"
        for method, path in routes
        if path.startswith(ACCOUNT) and method not in ("GET", "OPTIONS")
    }
    assert found == CHANGES.keys()


def test_every_route_refuses_another_tenants_ids_and_shows_nothing_of_its(routes, server, replica):
    # Only the other has a price for the model, so even that is its own.
    me, other = server.new_tenant(currency="CHF", rates=None), server.new_tenant(currency="CHF", name="Other")
    for one in (me, other):
        server.admin("PATCH", f"/keys/{one.key_id}", json={"transcript_access": True}).raise_for_status()
    set_retention(other, 1).raise_for_status()
    others = things_of(server, other) | replica | {"key_id": other.with_new_key().key_id}
    transcript_of(other, others["request_id"])
    my_manager, their_manager = (one.with_new_key(management=True) for one in (me, other))
    private, in_paths = (*others.values(), other.key_id, their_manager.key_id, "Other"), 0
    queries = {}, {"tenant_id": other.id}, {"cursor": others["request_id"][:-1] + "f"}
    for method, pattern in sorted(routes, key=lambda route: route[0] == "DELETE"):
        path = filled(pattern, others | {"model": MODEL, "name": MODEL})
        body = CHANGES.get(f"{method} {pattern.removeprefix(ACCOUNT)}")
        send = partial(server.http.request, method, path, json=body)
        is_by_id = path != pattern and method != "OPTIONS" and not path.startswith(("/admin", "/model"))
        for key, params in product((me, my_manager), queries):
            response = send(headers=bearer(key.secret), params=params)
            case, is_manager = (method, path, params, key is my_manager), key is my_manager
            assert [word for word in private if word not in path and word in response.text] == [], case
            if path.startswith("/admin"):
                assert response.status_code == 401, case
            elif method == "OPTIONS":
                continue
            elif not takes(method, pattern, management=is_manager):
                assert response.status_code == 403, case
            elif "cursor" not in params and (is_by_id or (params and path.startswith(ACCOUNT))):
                lacks_access = is_manager and path.endswith("/transcript") and not params
                assert response.status_code == (403 if lacks_access else 404), case
        if is_by_id:  # so the id was a good one
            owner = other if takes(method, pattern, management=False) else their_manager
            response = send(headers=bearer(owner.secret))
            assert response.is_success or (path.endswith("/cancel") and response.status_code != 404), path
            in_paths += 1
    assert in_paths >= 20
    log = server.admin("GET", "/audit", params={"tenant_id": other.id}).text
    assert [key.key_id for key in (me, my_manager) if key.key_id in log] == []


def test_every_change_that_an_operator_can_make_is_in_the_audit_log(
    routes, server, tenant, replica, upstream
):
    things = things_of(server, tenant) | replica | {"name": "new"}
    bodies = {
        "/admin/v1/tenants": {"name": "New"},
        "/admin/v1/prices": {"model": "m", "per_million": RATES},
        f"/admin/v1/tenants/{tenant.id}/credits": {"amount": "1.50", "reference": "wire"},
        f"/admin/v1/tenants/{tenant.id}/promotions": {"amount": 1, "reference": "r", "expires_at": FAR_OFF},
        f"/admin/v1/tenants/{tenant.id}/write-offs": {"amount": "0.000001", "reference": "lost"},
        f"/admin/v1/tenants/{tenant.id}/end-users/erase": {"end_user": "ann"},
        f"/admin/v1/tenants/{tenant.id}/end-user-budgets": {"end_user": "bob", "monthly_budget": "1"},
        f"/admin/v1/tenants/{tenant.id}/end-user-budgets/default": {"allow_no_end_user": True},
        "/admin/v1/plans": {"name": "New"},
        f"/admin/v1/plans/{things['plan_id']}/correct": {"monthly_fee": "1", "reason": "x"},
        f"/admin/v1/tenants/{tenant.id}/commitments": {"amount": "1", "months": 2},
        f"/admin/v1/commitments/{things['commitment_id']}": {"amount": "2", "reason": "x"},
        f"/admin/v1/commitments/{things['commitment_id']}/cancel": {"reason": "x"},
        f"/admin/v1/tenants/{tenant.id}/fixed-charges": {"description": "x", "unit_amount": "1"},
        f"/admin/v1/fixed-charges/{things['charge_id']}/withdraw": {"reason": "x"},
        "/admin/v1/models": {"name": "new", "upstreams": [{"url": upstream.url}]},
        "/admin/v1/models/new": {"draining": True},
        "/admin/v1/costs": {"model": MODEL, "per_hour": "1", "effective_from": "3000-01-01T00:00:00Z"},
        f"/admin/v1/costs/{things['cost_id']}/end": {"at": "2999-06-01T00:00:00Z"},
        f"/admin/v1/prices/{things['price_id']}/end": {"at": "2999-06-01T00:00:00Z"},
        "/admin/v1/discounts": {"tenant_id": tenant.id, "percent": "5"},
        f"/admin/v1/discounts/{things['discount_id']}/end": {"at": "2999-06-01T00:00:00Z"},
        "/admin/v1/replicas": {"model": "pooled"},
        "/admin/v1/sign-up-settings": {"trial_days": 29},
        "/admin/v1/users": {"email": "new@example.com", "role": "billing", "tenant_id": tenant.id},
        f"/admin/v1/users/{things['user_id']}": {"role": "billing"},
        f"/admin/v1/tenants/{tenant.id}/alert-rules": {
            "url": f"http://localhost:{server.http.base_url.port}",
            "monthly_spending": [10**11],
        },
        "/admin/v1/invoices": {"tenant_id": tenant.id},
        f"/admin/v1/invoices/{things['invoice_id']}/credit-notes": {"reason": "x"},
    }
    for kind in ("payment", "credit_note", "promotion"):
        bodies[f"/admin/v1/{kind.replace('_', '-')}s/{things[f'{kind}_id']}/reverse"] = {"reason": "x"}
    # Each of these needs an invoice in a state of its own.
    invoices = {
        end: new_invoice(server, tenant, end in ("pay", "void"))
        for end in ("pay", "void", "finalize", "refresh", "{invoice_id:str}")
    }
    bodies[f"/admin/v1/invoices/{invoices['{invoice_id:str}']}"] = {"purchase_order": "PO-1"}
    tenant.chat()
    changes = [one for one in routes if one[0] not in ("GET", "OPTIONS") and one[1].startswith("/admin")]
    # test_invoicing.py has Stripe for top-ups, and an import makes its prices as the route for one does.
    changes = [one for one in changes if not one[1].endswith(("/top-ups", "/prices/import"))]
    # Only a playground's key can be restored, which test_keys.py does.
    changes = [one for one in changes if not one[1].endswith("{key_id:str}/restore")]
    # These need Stripe, a mail server or an OpenID provider, and are tested with those.
    changes = [one for one in changes if not re.search("/auto-top-up/|/mails/|/sign-in|/reset-codes", one[1])]
    # These store nothing.
    changes = [one for one in changes if not one[1].endswith(("/preview", "/break-even"))]
    changes.sort(key=lambda one: not one[1].endswith("/write-offs"))  # while the tenant still owes
    changes.sort(key=lambda one: one[0] == "DELETE" and not one[1].endswith("/end"))  # before it is withdrawn
    changes.sort(key=lambda one: (one[0] == "DELETE", "resume" in one[1], not one[1].endswith("/pay")))
    changes.sort(key=lambda one: "{budget_id" not in one[1])  # before an erasure deletes it
    before = server.admin("GET", "/audit").json()["data"][0]["id"]
    for method, pattern in changes:
        path = filled(
            pattern, things | {"invoice_id": invoices.get(pattern.split("/")[-1], things["invoice_id"])}
        )
        server.http.request(
            method, path, headers=bearer(server.admin_key), json=bodies.get(path)
        ).raise_for_status()
    log = server.admin("GET", "/audit")
    events = [event for event in log.json()["data"] if event["id"] > before]
    elsewhere = "user.", "card.", "auto_top_up.", "mail.", "sign_in_"
    assert sorted(event["action"] for event in events) == sorted(
        {one for one in get_args(Action) if not one.startswith(elsewhere)}.union(
            f"user.{verb}" for verb in ("invite", "link", "update", "sign_out", "remove")
        )
        - {"admin_key.replace", "top_up.start", "records.prune", "database.restore", "database.move"}
        - {"key.import", "key.restore", "import.add", "transcript.read", "transcript.retention"}
    )
    assert {event["actor"] for event in events} == {"admin-key@127.0.0.1"}
    assert {"amount": "1.5", "reference": "wire"} in [event["details"] for event in events]
    assert "sk-sg-" not in log.text


def test_the_public_routes_need_no_key(server):
    assert [server.http.get(path).status_code for path in PUBLIC] == [200] * 4


def test_a_route_that_says_nothing_is_closed(app):
    @get("/forgotten")
    async def forgotten() -> str:
        return "secret"

    app.register(forgotten)
    with TestClient(app) as client:
        assert client.get("/forgotten").status_code == 401


def test_a_worker_never_loads_torch():
    program = "import sys, gateway.cli, gateway.server.serve; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_worker_never_loads_alembic():
    loaded = "saltgate.gateway.entry, saltgate.gateway.server.serve, saltgate.gateway.server.worker"
    program = f"import sys, {loaded}; sys.exit('alembic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
