"""The console without a browser: it reads pages and sends their forms."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from html.parser import HTMLParser

import httpx
from click.testing import CliRunner

from saltgate.gateway.cli import saltgate

PASSWORD = "correct horse battery"


class Page:
    """It has the attributes of its `_Content` too, and is parsed when one is first used."""

    def __init__(self, response):
        self.response, self.status, self.html = response, response.status_code, response.text

    @cached_property
    def _content(self):
        return _Content(self.html)

    def __getattr__(self, name):
        return getattr(self._content, name)


class _Content(HTMLParser):
    """`fields` are those of the page's main form, as a browser would send them."""

    def __init__(self, html):
        super().__init__()
        self.fields, self.links, self.tags, self.figures, self._texts = {}, set(), set(), [], []
        self._is_in_form, self._control = False, None
        self.feed(html)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        self.tags.add(tag)
        if tag == "a" and given["href"].startswith("/console"):
            self.links.add(given["href"].removeprefix("/console"))
        elif tag == "data":
            self.figures.append(given["value"])
        elif tag == "form":
            self._is_in_form = given.get("id") == "form"
        elif tag == "input" and (self._is_in_form or given["name"] == "csrf") and given.get("type") != "file":
            self.fields[given["name"]] = given.get("value", "")
        elif tag in ("select", "textarea") and self._is_in_form:
            self._control = tag, given["name"]
            self.fields |= {given["name"]: ""} if tag == "textarea" else {}
        elif (
            tag == "option" and self._control and ("selected" in given or self._control[1] not in self.fields)
        ):
            self.fields[self._control[1]] = given["value"]

    def handle_endtag(self, tag):
        if tag in ("select", "textarea"):
            self._control = None

    def handle_data(self, data):
        self._texts.append(data)
        if self._control and self._control[0] == "textarea":
            self.fields[self._control[1]] = "\r\n".join(data.splitlines())


class Visitor:
    def __init__(self, server, email=None, address=None, **headers):
        self.server, self.email = server, email
        self.http = httpx.Client(
            base_url=f"{server.url}/console",
            headers=headers,
            trust_env=False,
            transport=httpx.HTTPTransport(verify=server.trust, local_address=address),
            timeout=60,
        )

    def get(self, path, **params):
        return Page(self.http.get(path, params=params or None, follow_redirects=True))

    def send(self, path, page, files=None, **typed):
        fields = page.fields | {name.replace("__", "."): value for name, value in typed.items()}
        return Page(self.http.post(path, data=fields, files=files, follow_redirects=True))

    def submit(self, path, /, **typed):
        """Opens a form and sends it. A double underscore in a name is a dot."""
        page = self.get(path)
        assert page.status == 200, page.text
        assert {name.replace("__", ".") for name in typed} - {"save", "preview"} <= page.fields.keys()
        return self.send(path, page, **typed)

    def do(self, path, /, **typed):
        """Submits a form, and confirms it if it asks."""
        page = self.submit(path, **typed)
        if "confirmed" in page.fields:
            page = self.send(path, page)
        assert page.status == 200, page.text
        return page

    def join(self, link, password=PASSWORD, **more):
        return self.submit(link.partition("/console")[2], password=password, again=password, **more)

    def sign_in(self, password=PASSWORD):
        return self.submit("/sign-in", email=self.email, password=password)

    @property
    def is_signed_in(self):
        return self.http.get("/account").status_code == 200


def users_command(server, *arguments):
    with ThreadPoolExecutor(1) as thread:  # Playwright keeps an event loop running in this one
        line = ["users", *arguments, *server.store_options]
        result = thread.submit(CliRunner().invoke, saltgate, line, catch_exceptions=False).result()
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def invite(server, role="owner", tenant_id=None, email=None):
    email, scope = (
        email or f"{uuid.uuid4().hex[:8]}@example.com",
        ["--tenant", tenant_id] if tenant_id else [],
    )
    return users_command(server, "invite", email, "--role", role, "--server-url", server.url, *scope)


def new_user(server, role="owner", tenant_id=None, **headers):
    invited = invite(server, role, tenant_id)
    visitor = Visitor(server, invited["user"]["email"], **headers)
    visitor.id = invited["user"]["id"]
    assert visitor.join(invited["link"]).status == 200
    return visitor


def crawl(visitor, *starts):
    """One page of each kind that links lead to, by its path."""
    pages, seen, waiting = {}, set(), list(starts or ["/"])
    while waiting:
        path = waiting.pop()
        if (kind := kind_of(path)) not in seen and not kind.endswith(("/pdf", "/export")):
            seen.add(kind)
            pages[path] = visitor.get(path)
            waiting += sorted(pages[path].links)
    return pages


def kind_of(path):
    parts = path.partition("?")[0].split("/")
    return "/".join("{}" if "_" in part else part for part in parts) or "/"
