import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.console import PASSWORD, Visitor, invite, new_user, users_command
from tests.support.server import serve_upstream

ADDRESSES = (f"127.0.1.{number}" for number in range(1, 255))
LINK = r"(http\S+/console/join/\w+)"


def elsewhere(server, email):
    return Visitor(server, email, next(ADDRESSES))


def sign_out(visitor):
    visitor.send("/sign-out", visitor.get("/account"))
    assert not visitor.is_signed_in


def join(server, email, tenant, password=PASSWORD):
    visitor = elsewhere(server, email)
    assert visitor.join(invite(server, "owner", tenant.id, email)["link"], password).status == 200
    return visitor


def test_the_link_of_a_start_makes_one_owner_who_cannot_be_removed(tmp_path, upstream, run):
    with serve_upstream(tmp_path, upstream) as server:
        earlier = server.secret(LINK)
    with serve_upstream(tmp_path, upstream) as server:
        link, owner = server.secret(LINK), Visitor(server, "first@example.com")
        assert link != earlier
        refused = owner.join(link, "too short", email=owner.email)
        assert (refused.status, refused.fields["email"], refused.fields["password"]) == (400, owner.email, "")
        assert "12 to 200 characters" in refused.text
        assert "Get started" in owner.join(link, email=owner.email).text
        assert [Visitor(server).get(one.partition("/console")[2]).status for one in (link, earlier)] == [
            404,
            404,
        ]
        [user] = users_command(server, "list")
        assert "only owner" in owner.submit(f"/users/{user['id']}/role", role="billing").text
        assert "only owner" in run(f"users remove {owner.email}").stderr
    with closing(sqlite3.connect(tmp_path / "data/saltgate.db")) as database:
        stored = "\n".join(database.iterdump()).lower()
    assert "$argon2id$" in stored
    assert [one for one in (PASSWORD, link[-48:], *owner.http.cookies.values()) if one in stored] == []
    with serve_upstream(tmp_path, upstream) as server:
        assert (server.secret(LINK), server.printed(r"Console: (\S+)")) == (link, f"{server.url}/console")


def test_the_cookie_is_new_at_sign_in_and_out_of_reach_of_scripts(server, owner):
    visitor = Visitor(server, f" {owner.email.upper()} ")
    form = visitor.get("/sign-in")
    [before] = visitor.http.cookies.values()
    signed_in = visitor.send("/sign-in", form, email=visitor.email, password=PASSWORD)
    cookie = signed_in.response.history[0].headers["set-cookie"].lower()
    assert before not in cookie
    assert {"httponly", "samesite=lax", "path=/console"} <= set(cookie.split("; "))
    assert (
        "Secure"
        in Visitor(server, **{"x-forwarded-proto": "https"}).get("/sign-in").response.headers["set-cookie"]
    )
    for page in (form, signed_in, visitor.get("/nowhere"), visitor.get("/requests", status="x")):
        policy = page.response.headers["content-security-policy"]
        assert ("script-src 'self';" in policy, "unsafe" in policy, "frame-ancestors 'none'" in policy) == (
            True,
            False,
            True,
        )


@pytest.mark.parametrize(
    "wanted", ["https://other.invalid", "//other.invalid", "/console/../metrics", "/console/\r\nx: y"]
)
def test_sign_in_leads_only_to_the_console(server, owner, wanted):
    assert owner.http.get("/sign-in", params={"next": wanted}).headers["location"] == "/console"


def test_guesses_are_limited_even_at_once_and_lock_nobody_else_out(server):
    user = new_user(server)
    guesser = elsewhere(server, user.email)
    form = guesser.get("/sign-in")
    with ThreadPoolExecutor(8) as pool:
        pages = list(
            pool.map(
                lambda n: guesser.send("/sign-in", form, email=user.email, password=f"guess {n}"), range(8)
            )
        )
    assert sorted(page.status for page in pages) == [400] * 5 + [429] * 3
    assert "Try again in 15 min" in guesser.sign_in().text
    assert elsewhere(server, user.email).sign_in().status == 200
    guesser.join(users_command(server, "link", user.email)["link"])
    sign_out(guesser)
    assert guesser.sign_in().status == 200
    unknown = elsewhere(server, "nobody@example.com").sign_in()
    assert unknown.text == next(page.text for page in pages if page.status == 400)


def test_a_forwarded_address_is_not_believed_and_guesses_lock_no_known_browser_out(server):
    user, address = new_user(server), next(ADDRESSES)
    guesses = [
        Visitor(server, user.email, address, **{"x-forwarded-for": f"192.0.2.{n}"}).sign_in("wrong").status
        for n in range(7)
    ]
    assert guesses == [400] * 5 + [429] * 2
    known = elsewhere(server, user.email)
    assert known.sign_in().status == 200
    sign_out(known)
    for guesser in [elsewhere(server, user.email) for _ in range(5)]:
        for _ in range(5):
            guesser.sign_in("wrong")
    assert elsewhere(server, user.email).sign_in().status == 429
    assert [known.sign_in("wrong").status, known.sign_in().status] == [400, 200]


def test_an_invitation_tells_nothing_of_other_accounts_and_blocks_none(server, owner):
    a, b = server.new_tenant(name="Tenant A"), server.new_tenant(name="Tenant B")
    of_a, of_b = new_user(server, tenant_id=a.id), new_user(server, tenant_id=b.id)
    answers, links = set(), {}
    for email in (of_b.email, owner.email, later := f"later-{of_b.email}"):
        page = of_a.do(f"/tenants/{a.id}/users/invite", email=email)
        links[email] = re.search(r"/console/join/\w+", page.html)[0]
        answers.add(page.text.replace(email, "").replace(links[email], ""))
    assert len(answers) == 1

    # Whoever has the link gets an account with A, and nothing of the others.
    for email, link in links.items():
        assert Visitor(server).join(link, "chosen by tenant A").status == 200
        page = elsewhere(server, email).sign_in("chosen by tenant A")
        assert ("Tenant A" in page.text, "Tenant B" in page.text) == (True, False)
    assert "Tenant B" in elsewhere(server, of_b.email).sign_in().text
    assert (of_b.is_signed_in, owner.is_signed_in) == (True, True)
    assert "Tenant B" in join(server, later, b).get("/").text
    events = server.admin("GET", "/audit", params={"tenant_id": a.id}).json()["data"]
    actors = {event["actor"] for event in events}
    assert (f"user:{owner.email}/{a.id}" in actors, f"user:{owner.email}" in actors) == (True, False)


def test_one_person_with_one_password_chooses_among_tenants(server):
    tenants = [server.new_tenant(name=name) for name in ("First <b>", "Second")]
    email = f"both-{tenants[0].id}@example.com".lower()
    for tenant in tenants:
        join(server, email, tenant)
    visitor = elsewhere(server, email)
    choosing = visitor.sign_in()
    assert ("First <b>" in choosing.text, "Second" in choosing.text, visitor.is_signed_in) == (
        True,
        True,
        False,
    )
    [second] = users_command(server, "list", "--tenant", tenants[1].id)
    page = visitor.send("/sign-in", choosing, account=second["id"], password=PASSWORD)
    assert ("First" in page.text, "Second" in page.text, visitor.is_signed_in) == (False, True, True)
    assert users_command(server, "remove", email, "--tenant", tenants[1].id) == second
    assert "First <b>" in visitor.sign_in().text


def test_an_account_of_ones_own_buys_no_guesses_at_its_namesakes(server):
    victim, tenant = new_user(server), server.new_tenant()
    guesser, statuses = join(server, victim.email, tenant), []
    for n in range(6):
        guesser.join(
            users_command(server, "link", victim.email, "--tenant", tenant.id)["link"], f"guess number {n}"
        )
        guesser.http.cookies.clear()
        statuses.append(guesser.sign_in(f"guess number {n}").status)
    assert statuses == [200] * 5 + [429]


def test_sessions_end_at_once(server, owner):
    user = new_user(server, "billing")

    def second_browser():
        (other := Visitor(server, user.email)).sign_in()
        assert other.is_signed_in
        return other

    other, page = second_browser(), user.get("/account")
    [end] = re.findall(r"/account/sessions/\w+/end", page.html)
    owner.send(end, owner.get("/account"))
    assert other.is_signed_in  # it is not the owner's
    user.send(end, page)
    assert (other.is_signed_in, user.is_signed_in) == (False, True)

    other = second_browser()
    copied = dict(other.http.cookies)
    other.send("/sign-out", other.get("/account"))
    other.http.cookies = copied
    assert not other.is_signed_in

    other = second_browser()
    assert user.submit("/account/password", current="wrong", password=PASSWORD, again=PASSWORD).status == 400
    user.do("/account/password", current=PASSWORD, password=PASSWORD, again=PASSWORD)
    assert (other.is_signed_in, user.is_signed_in) == (False, True)

    owner.do(f"/users/{user.id}/role", role="read_only")
    assert user.get("/prices/new").status == 403
    owner.do(f"/users/{user.id}/sign-out")
    assert not user.is_signed_in
    other = second_browser()
    owner.do(f"/users/{user.id}/remove")
    assert (other.is_signed_in, other.sign_in().status) == (False, 400)
    actions = [
        event["action"]
        for event in server.admin("GET", "/audit").json()["data"]
        if event["target_id"] == user.id
    ]
    assert actions[::-1] == [
        f"user.{end}" for end in ("invite", "password", "password", "update", "sign_out", "remove")
    ]


def test_a_new_link_replaces_the_last_and_then_the_password(server, owner):
    user = new_user(server, "read_only")
    first = users_command(server, "link", user.email)["link"]
    second = re.search(LINK, owner.do(f"/users/{user.id}/link").text)[1][: len(server.url) + 62]
    assert user.get(first.partition("/console")[2]).status == 404
    assert Visitor(server).join(second, "another caf\u00e9 password").status == 200
    assert (user.is_signed_in, user.sign_in().status, user.sign_in("another cafe\u0301 password").status) == (
        False,
        400,
        200,
    )


def test_an_address_has_one_account_with_the_operator_and_an_invitation_is_no_password(server, owner):
    email = invite(server, "billing")["user"]["email"]
    assert "has an account or an invitation" in owner.submit("/users/invite", email=email.upper()).text
    assert elsewhere(server, email).sign_in().status == 400


@pytest.mark.parametrize(("end", "typed"), [("remove", {}), ("role", {"role": "billing"})])
def test_an_owner_who_steps_down_keeps_no_way_back(server, owner, end, typed):
    leaving = new_user(server)
    page = leaving.do("/users/invite", email=f"second-{leaving.email}", role="owner")
    link = re.search(r"/join/\w+", page.html)[0]
    assert leaving.get(link).status == 200
    owner.do(f"/users/{leaving.id}/{end}", **typed)
    assert leaving.get(link).status == 404
