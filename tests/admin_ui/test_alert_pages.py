from harness.programs import wait_for
from tests.support.console import Visitor
from tests.support.receiver import running_receiver


def test_a_tenant_sets_a_webhook_tests_it_and_hears_once_from_two_workers(self_service):
    server = self_service.server
    tenant, user = server.new_tenant(credit="10"), Visitor(server, **{"x-forwarded-for": "10.9.0.1"})
    user.join(server.create("/users", email="hooks@example.com", role="billing", tenant_id=tenant.id)["link"])
    base, manager = f"/tenants/{tenant.id}/alerts", tenant.with_new_key(management=True)
    with running_receiver() as receiver:
        typed = {"name": "Pager", "url": receiver.url}
        assert "no comma within" in user.submit(f"{base}/new-webhook", monthly_spending="1,500", **typed).text
        page = user.do(f"{base}/new-webhook", monthly_spending="500, 1500", **typed)
        receiver.secret = page.html.partition('id="secret">')[2].partition("<")[0]
        [rule] = server.admin("GET", f"/tenants/{tenant.id}/alert-rules").json()["data"]
        user.do(f"/alerts/{rule['id']}/edit", low_balance="10", monthly_spending="")
        user.do(f"/alerts/{rule['id']}/test")
        wait_for(
            lambda: user.get(base).text.count("Delivered") == 3
        )  # the last outcome, and two in the history
    assert sorted(one["type"] for one in receiver.alerts) == ["balance.low", "test"]
    listed = manager.get(f"/account/alert-rules/{rule['id']}").json()
    assert (listed["monthly_spending"], listed["last_delivery"]["status"]) == ([], "delivered")
    assert tenant.get("/account/alert-rules").status_code == 403
    assert "No alerts yet" in user.do(f"/alerts/{rule['id']}/delete").text
