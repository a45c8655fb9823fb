"""Mail from a running server: invitations, forgotten passwords, and the operator's view."""

from harness.programs import wait_for
from tests.support.console import Visitor, new_user
from tests.support.mail import link_in

NEW = "another long password"


def test_an_invited_user_joins_forgets_the_password_and_resets_it(self_service):
    server, mailbox, email = self_service.server, self_service.mailbox, "forgetful@example.com"
    tenant_id = server.create("/tenants", name="Forgetful")["id"]
    owner = new_user(server, "owner", tenant_id)
    invited = owner.do(f"/tenants/{tenant_id}/users/invite", email=email)
    assert f"A link is on its way to {email}" in invited.text
    assert "/join/" not in invited.html
    user = Visitor(server, email)
    user.join(link_in(mailbox.wait_for(email, "invited")))
    assert user.is_signed_in

    stranger = Visitor(server, email, host="elsewhere.example", **{"x-forwarded-for": "10.25.0.1"})
    assert "/forgot-password" in stranger.get("/sign-in").links
    answers = [stranger.do("/forgot-password", email=one).html for one in (email, "nobody@example.com")]
    assert answers[0] == answers[1]
    origin, _, path = link_in(mailbox.wait_for(email, "Reset")).partition("/console")
    assert origin == server.url
    assert stranger.http.post(path, data={"password": NEW, "again": NEW}).status_code == 403
    assert user.is_signed_in
    assert "Your password is changed" in stranger.do(path, password=NEW, again=NEW).text
    assert (user.is_signed_in, stranger.is_signed_in, stranger.get(path).status) == (False, False, 404)
    assert (user.sign_in().status, user.sign_in(NEW).status, user.is_signed_in) == (400, 200, True)
    assert path[-48:] not in server.output


def test_the_operator_sees_a_refusal_and_tries_again(self_service):
    server, mailbox, email = self_service.server, self_service.mailbox, "not-yet@example.com"
    operator = new_user(server, host="elsewhere.example")
    assert f"{server.url}/console/join/" in operator.do("/users/invite", email="colleague@example.com").text
    mailbox.unknown.add(email)
    operator.do("/mail/test", recipient=email)
    [mail] = wait_for(lambda: server.admin("GET", "/mails", params={"status": "refused"}).json()["data"])
    assert "mails could not be sent" in operator.get("/health").text
    page = operator.get("/mail", status="refused")
    assert "550 5.1.1 No such user" in page.text
    mailbox.unknown.remove(email)
    assert "is queued again" in operator.send(f"/mail/{mail['id']}/retry", page).text
    mailbox.wait_for(email, "test mail")
    assert server.admin("POST", f"/mails/{mail['id']}/retry").status_code == 409
    server.create("/mails/test", recipient=email)
    mailbox.wait_for(email, "test mail", count=2)
    actions = [one["action"] for one in server.admin("GET", "/audit").json()["data"]]
    assert [one for one in actions if one.startswith("mail.")] == ["mail.test", "mail.retry", "mail.test"]
