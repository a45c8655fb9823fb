"""The pages of models, without a browser."""

import re

import pytest

from harness.programs import wait_for
from tests.support.console import crawl, new_user
from tests.support.server import MODEL, RATES, serve_upstream
from tests.support.things import FAR_OFF
from tests.support.upstream import Whole, running_upstream

KEY = "sk-upstream-0123456789"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, _upstream):
    with serve_upstream(tmp_path_factory.mktemp("models"), _upstream) as server:
        yield server
        assert [word for word in ("Traceback", KEY) if word in server.output] == []


@pytest.fixture(scope="module")
def owner(gateway):
    return new_user(gateway)


class Pool:
    """A model of two upstreams, of which `a` has a key."""

    def __init__(self, gateway, name, url):
        upstreams = [{"name": "a", "url": url, "api_key": KEY}, {"name": "b/2", "url": url}]
        self.name, self._gateway = name, gateway
        upstreams = [one | {"model": "remote/name"} for one in upstreams]
        self.path = f"/models/{gateway.create('/models', name=name, upstreams=upstreams)['id']}"

    def stored(self):
        return self._gateway.admin("GET", f"/models/{self.name}").json()

    def members(self, field):
        stored = self.stored()
        pairs = zip(stored["upstreams"], stored["members"], strict=True)
        return {one["name"]: (one | state)[field] for one, state in pairs}

    def change(self, **fields):
        self._gateway.admin("PATCH", f"/models/{self.name}", json=fields).raise_for_status()


@pytest.fixture
def pool(gateway, upstream, request):
    yield (pool := Pool(gateway, f"org/{request.node.originalname[5:40]}", upstream.url))
    gateway.admin("DELETE", f"/models/{pool.name}")


def test_a_key_is_never_shown_not_even_in_a_form_with_a_mistake(gateway, owner, pool, upstream):
    pages = [
        owner.submit("/models/new", name=MODEL, upstream__url=upstream.url, upstream__api_key=KEY),
        owner.submit(f"{pool.path}/upstreams/new", url="ftp://127.0.0.1", api_key=KEY),
        owner.submit(f"{pool.path}/upstreams/edit?member=a", weight="heavy", api_key=KEY),
    ]
    assert [(page.status, "Type it again" in page.text) for page in pages] == [
        (409, True),
        *[(400, True)] * 2,
    ]
    pages += crawl(owner, "/models", pool.path).values()
    assert [page.response.url for page in pages if KEY in page.html] == []


def test_a_stored_key_stays_until_it_is_replaced_or_removed(gateway, owner, pool, upstream):
    edit, tenant = f"{pool.path}/upstreams/edit?member=a", gateway.new_tenant(models=[pool.name])
    owner.do(f"{pool.path}/members/drain?member=b/2")

    def key_sent():
        tenant.chat(model=pool.name).raise_for_status()
        return {name.lower(): value for name, value in upstream.calls[-1].headers.items()}.get(
            "authorization"
        )

    owner.do(edit, weight="3")
    assert key_sent() == f"Bearer {KEY}"
    assert "“API key” must be given again" in owner.submit(edit, url=f"{upstream.url}/other").text
    assert "Either type" in owner.submit(edit, api_key="new", removes_key="True").text
    owner.do(edit, api_key="new")
    assert key_sent() == "Bearer new"
    owner.do(edit, removes_key="True")
    assert key_sent() is None


def test_a_form_left_open_undoes_no_other_change(owner, pool, upstream):
    edit, add = f"{pool.path}/upstreams/edit?member=a", f"{pool.path}/upstreams/new"
    left_open = {path: owner.get(path) for path in (edit, add, f"{pool.path}/edit")}
    owner.do(edit, priority="4")
    owner.do(f"{pool.path}/members/remove?member=b/2")
    pool.change(aliases=["theirs"], listing={"display_name": "Theirs"})

    owner.send(add, left_open[add], name="c", url=upstream.url, model="remote/name")
    owner.send(edit, left_open[edit], weight="2")
    owner.send(f"{pool.path}/edit", left_open[f"{pool.path}/edit"], listing__description="Mine")
    assert (pool.members("priority"), pool.members("weight")) == ({"a": 4, "c": 0}, {"a": 2, "c": 1})
    stored = pool.stored()
    assert (stored["aliases"], *list(stored["listing"].values())[:2]) == (["theirs"], "Theirs", "Mine")

    refused = owner.send(f"{pool.path}/edit", left_open[f"{pool.path}/edit"], aliases="mine")
    assert (refused.status, "Someone else has changed it to theirs" in refused.text) == (409, True)
    assert pool.stored()["aliases"] == ["theirs"]
    owner.send(f"{pool.path}/edit", refused)
    assert pool.stored()["aliases"] == ["mine"]


def test_a_key_goes_to_no_server_that_its_form_did_not_show(owner, pool, upstream):
    left_open = owner.get(edit := f"{pool.path}/upstreams/edit?member=b/2")
    owner.do(edit, url=f"{upstream.url}/moved")
    assert owner.send(edit, left_open, api_key=KEY).status == 409
    assert pool.members("has_api_key") == {"a": True, "b/2": False}


@pytest.mark.parametrize(
    ("path", "typed", "field", "problem"),
    [
        ("/models/new", {"name": "new"}, "source", "“Weights” for an engine"),
        ("/models/new", {"name": "new", "upstream__model": "x"}, "upstream.url", "is required"),
        ("/models/new", {"name": "new", "upstream__url": "nowhere"}, "upstream.url", "URL"),
        ("{}/engine", {"source": "/no/such/folder"}, "source", "cannot be served"),
        ("{}/engine", {"source": "/none", "settings": "threads"}, "settings", "a name and a value"),
        ("{}/engine", {"source": "/none", "settings": "thread = 1"}, "settings", "did you mean"),
        ("{}/upstreams/edit?member=a", {"priority": "1001"}, "priority", "at most 1000"),
        ("{}/upstreams/edit?member=a", {"tiers": "gold"}, "tiers", "gold"),
        ("{}/edit", {"fallbacks": "nobody"}, "fallbacks", "must name another model"),
        ("{}/edit", {"listing__datacenters": "Atlantis"}, "listing.datacenters", "country codes"),
        ("{}/retire", {}, "retires_at", "required"),
    ],
)
def test_a_mistake_is_shown_at_its_field_and_changes_nothing(owner, pool, path, typed, field, problem):
    def definition():
        return pool.stored() | {"members": None, "status": None, "kind": None}

    before, page = definition(), owner.submit(path.format(pool.path), **typed)
    assert (page.status, f'id="field-{field}-error"' in page.html) == (400, True), page.text
    assert problem in page.text
    assert definition() == before


def test_confirmations_say_where_requests_will_go(owner, pool):
    assert "new requests go to b/2." in owner.get(f"{pool.path}/members/drain?member=a").text
    owner.do(f"{pool.path}/members/drain?member=b/2")
    removal = owner.get(f"{pool.path}/members/remove?member=a").text
    assert "new requests are refused" in removal
    assert "Its key is forgotten" in removal
    pool.change(fallbacks=[MODEL])
    assert f"new requests go to {MODEL}." in owner.get(f"{pool.path}/drain").text
    owner.do(f"{pool.path}/members/remove?member=b/2")
    assert "only member" in owner.submit(f"{pool.path}/members/remove?member=a").text


def test_a_fixed_model_is_shown_as_fixed_and_cannot_be_changed(gateway, owner):
    path = f"/models/{gateway.admin('GET', f'/models/{MODEL}').json()['id']}"
    page = owner.get(path)
    assert "fixed by the server's flags" in page.text
    assert [link for link in page.links if link.startswith(f"{path}/")] == []
    assert [owner.get(f"{path}/{end}").status for end in ("edit", "delete", "engine")] == [409] * 3


def test_a_model_without_a_price_links_to_setting_one(gateway, owner, upstream):
    gateway.create("/prices", model=MODEL, per_million=RATES)  # which ends starter prices
    page = owner.do("/models/new", name="a b&c", upstream__url=upstream.url, upstream__model="remote/name")
    assert "has no price" in page.text
    [link] = [one for one in page.links if one.startswith("/prices/new")]
    assert link in owner.get("/models").links
    rates = {f"per_million__{name}": "1" for name in ("input", "output", "cache_read")}
    owner.do(link, **rates)
    assert "a b&c has no price" not in owner.get("/models").text


def test_a_price_below_cost_is_pointed_out_before_it_is_saved(gateway, owner, pool):
    gateway.create("/costs", model=pool.name, member="a", per_million={"input": "3", "output": "3"})
    rates = {f"per_million__{name}": "1" for name in ("input", "output", "cache_read")}
    warned = owner.submit(path := f"/prices/new?model={pool.name}", **rates)
    assert "is below the cost of a" in warned.text
    assert "Price set." in owner.send(path, warned).text


def test_a_change_to_a_model_says_whom_it_reaches_and_whether_it_did_anything(gateway, owner, pool):
    assert "it was used by nobody" in owner.get(f"{pool.path}/drain").text
    tenant = gateway.new_tenant(models=[pool.name])
    tenant.chat(model=pool.name).raise_for_status()
    gateway.create("/costs", model=pool.name, member="a", per_hour="2")
    name = gateway.admin("GET", f"/tenants/{tenant.id}").json()["name"]
    assert f"it was used by {name}." in owner.get(f"{pool.path}/delete").text
    removal = owner.get(f"{pool.path}/members/remove", member="a")
    assert "The cost of a, 2.00 USD an hour, runs until you end it." in removal.text
    assert f"{pool.name} drained" in owner.do(f"{pool.path}/drain").text
    assert f"{pool.name} was like that already" in owner.do(f"{pool.path}/drain").text
    _, event = gateway.admin("GET", "/audit", params={"limit": 2}).json()["data"]
    assert (event["before"]["draining"], event["details"]["draining"]) == (False, True)


def test_a_member_that_is_down_shows_its_cause_to_operators_alone(gateway, owner, pool):
    tenant = gateway.new_tenant(models=[pool.name])
    with running_upstream() as rented:
        owner.do(f"{pool.path}/upstreams/new", name="rented-gpu", url=rented.url, model="remote/name")
        for member in ("a", "b/2"):
            owner.do(f"{pool.path}/members/drain?member={member}")
        tenant.chat(model=pool.name).raise_for_status()
        rented.models = Whole(500, {})
        wait_for(lambda: pool.members("state")["rented-gpu"] == "down")
        reader = new_user(gateway, "read_only")
        for path in ("/models", pool.path, "/health"):
            assert re.search("rented-gpu.*status 500", reader.get(path).text), path
        portal = "".join(page.html for page in crawl(new_user(gateway, "owner", tenant.id)).values())
        assert [word for word in ("rented-gpu", rented.url, "remote/name") if word in portal] == []


def test_a_retirement_can_be_moved_and_cancelled(owner, pool):
    pool.change(retires_at=FAR_OFF, successor=MODEL)
    owner.do(f"{pool.path}/retire", retires_at="2998-06-01T12:00")
    assert (pool.stored()["retires_at"], pool.stored()["successor"]) == ("2998-06-01T12:00:00Z", MODEL)
    owner.do(f"{pool.path}/retire", successor="")
    page = owner.get(pool.path)
    assert "From then, requests for it are refused" in page.text
    owner.send(f"{pool.path}/reinstate", page)
    assert pool.stored()["retires_at"] is None
