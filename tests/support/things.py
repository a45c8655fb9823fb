"""One of everything that a path can name."""

import re
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from urllib.parse import quote, urlencode

from tests.support.server import MODEL, RATES
from tests.support.sign_ups import waiting_applicant

FAR_OFF = "2999-01-01T00:00:00Z"
OF_A_MEMBER = "upstreams/edit", "members/drain", "members/resume", "members/remove"


def new_invoice(server, tenant, finalized=True):
    server.create("/prices", model=MODEL, tenant_id=tenant.id, per_million=RATES | {"input": "100000"})
    tenant.chat().raise_for_status()
    invoice_id = server.create("/invoices", tenant_id=tenant.id)["id"]
    if finalized:
        server.admin("POST", f"/invoices/{invoice_id}/finalize").raise_for_status()
    return invoice_id


def contract_of(server, tenant_id):
    later, path = datetime.now(UTC) + timedelta(days=400), f"/tenants/{tenant_id}"
    commitment = server.create(f"{path}/commitments", amount="1", months=1, first_month=f"{later:%Y-%m}")
    charge = server.create(
        f"{path}/fixed-charges",
        description=server.admin("GET", path).json()["name"],
        unit_amount="1",
        kind="recurring",
        starts_at=later.isoformat(),
    )
    return {"commitment_id": commitment["id"], "charge_id": charge["id"]}


def alert_rule_of(server, tenant_id):
    """Its URL is the server's own, and is refused at delivery unless the server allows loopback."""
    url = f"http://localhost:{server.http.base_url.port}/health/live"
    name = server.admin("GET", f"/tenants/{tenant_id}").json()["name"]
    rule = server.create(f"/tenants/{tenant_id}/alert-rules", name=name, url=url, monthly_spending=[10**11])
    return rule["id"]


def things_of(server, tenant):
    """An id for each parameter that a path may have. A route with a new one fails here until it is added."""
    future = {"model": "future", "tenant_id": tenant.id, "effective_from": FAR_OFF}
    request_id, invoice_id = tenant.chat().json()["id"], new_invoice(server, tenant)
    file_id = tenant.sdk.files.create(file=("empty.jsonl", b""), purpose="batch").id
    batch = tenant.sdk.batches.create(
        input_file_id=file_id, endpoint="/v1/completions", completion_window="24h"
    )
    user = server.create(
        "/users", email=f"{request_id[-28:]}@example.com", role="read_only", tenant_id=tenant.id
    )
    return {
        "file_id": file_id,
        "batch_id": batch.id,
        "mail_id": f"mail_{request_id[-28:]}",  # this server sends none
        "tenant_id": tenant.id,
        "key_id": tenant.key_id,
        "rule_id": alert_rule_of(server, tenant.id),
        "user_id": user["id"],
        "request_id": request_id,
        "invoice_id": invoice_id,
        "credit_note_id": server.create(f"/invoices/{invoice_id}/credit-notes", reason="x", amount="0.01")[
            "id"
        ],
        "payment_id": server.create(f"/tenants/{tenant.id}/credits", amount="0.01", reference=invoice_id)[
            "id"
        ],
        "promotion_id": server.create(
            f"/tenants/{tenant.id}/promotions", amount="0.01", reference=invoice_id, expires_at=FAR_OFF
        )["id"],
        "cost_id": server.create("/costs", model=MODEL, per_hour="1", effective_from=FAR_OFF)["id"],
        **contract_of(server, tenant.id),
        "discount_id": server.create("/discounts", tenant_id=tenant.id, percent="5", effective_from=FAR_OFF)[
            "id"
        ],
        "sign_up_id": waiting_applicant(server, server.admin("GET", f"/tenants/{tenant.id}").json()["name"]),
        "budget_id": server.admin(
            "POST", f"/tenants/{tenant.id}/end-user-budgets", json={"end_user": "eve", "monthly_budget": "1"}
        ).json()["id"],
        "plan_id": server.create("/plans", name="Plan")["id"],
        "response_id": tenant.post(
            "/responses", json={"model": MODEL, "input": "Hi", "max_output_tokens": 1}
        ).json()["id"],
        "price_id": server.create("/prices", per_million=RATES, **future)["id"],
    }


@contextmanager
def stored_model(server, upstream, name="stored", member="first", **fields):
    """A model of two upstreams. It is deleted afterwards, since other tests list a shared server's models."""
    upstreams = [{"name": one, "url": upstream.url, "model": "remote/name"} for one in (member, "second")]
    yield {
        "model_id": server.create("/models", name=name, upstreams=upstreams, **fields)["id"],
        "member": member,
    }
    server.admin("DELETE", f"/models/{quote(name)}").raise_for_status()


def filled(path, things):
    return re.sub(r"\{(\w+)(:\w+)?\}", lambda parameter: things[parameter[1]], path)


def path_to(view, things):
    """The console's pages of a member take its name in the query."""
    query = f"?{urlencode({'member': things['member']})}" if view.path.endswith(OF_A_MEMBER) else ""
    return filled(view.path, things) + query
