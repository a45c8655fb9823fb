"""Budgets and the limits on each model, in the forms and on the pages of tenants, keys and plans."""

import uuid

import pytest

from tests.support.server import MODEL

TYPED = {
    "limits__daily_budget": "2",
    "limits__total_budget": "70",
    "limits__models": f"{MODEL}: daily_budget=1.50, requests_per_minute=60\r\n",
}


def test_they_are_saved_shown_and_left_alone_by_other_changes(server, owner, tenant):
    plan = server.create("/plans", name=uuid.uuid4().hex)
    for path, form, page in (
        (f"/tenants/{tenant.id}", "limits", f"/tenants/{tenant.id}"),
        (f"/keys/{tenant.key_id}", "edit", f"/tenants/{tenant.id}/keys"),
        (f"/plans/{plan['id']}", "edit", "/plans"),
    ):
        owner.do(f"{path}/{form}", **TYPED)
        owner.do(f"{path}/{form}", limits__concurrent_requests="3")
        limits = server.admin("GET", path).json()["limits"]
        assert (limits["daily_budget"], limits["total_budget"]) == ("2", "70")
        assert limits["models"][MODEL]["daily_budget"] == "1.5"
        shown = owner.get(page).text
        assert all(words in shown for words in (MODEL, "60 requests a minute", "$1.50 a day", "$70.00")), (
            shown
        )
        owner.do(f"{path}/{form}", limits__models="")
        assert server.admin("GET", path).json()["limits"]["models"] is None


@pytest.mark.parametrize(
    ("typed", "problem"), [("absent: daily_budget=1", "There is no model"), (MODEL, "a model and its limits")]
)
def test_a_mistake_is_named(owner, tenant, typed, problem):
    path = f"/tenants/{tenant.id}/limits"
    assert problem in owner.send(path, owner.get(path), limits__models=typed).text
