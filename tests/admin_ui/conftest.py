import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright

from tests.support.browser import WIDE, Tab
from tests.support.console import new_user

# The first draws pages as the others do, but has no toolbars and menus to draw beside each.
_PROGRAMS = "chromium-headless-shell", "chromium", "chromium-browser"
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
# No page lives long enough to earn back what V8's last compiler, or another thread or process, would cost.
_THRIFTY = [
    "--disable-gpu",
    "--in-process-gpu",
    "--js-flags=--no-turbofan --single-threaded --min-semi-space-size=32",
]


@pytest.fixture(scope="session")
def owner(server):
    return new_user(server)


@pytest.fixture(scope="module")  # while it is open, no async test can run in this process
def chromium(missing):
    if not (program := next(filter(None, map(shutil.which, _PROGRAMS)), None)):
        missing("Chromium", "apt-get install chromium-headless-shell")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*_OFFLINE, *_THRIFTY])


@pytest.fixture
def new_tab(chromium):
    """Each has cookies of its own. The test fails if one of them saw an error."""
    tabs = []
    with ExitStack() as stack:

        def open_tab(server, **options):
            options = {"viewport": WIDE, "permissions": ["clipboard-read", "clipboard-write"]} | options
            tabs.append(Tab(stack.enter_context(chromium.new_context(**options)), server))
            return tabs[-1]

        yield open_tab
    assert [error for tab in tabs for error in tab.errors] == []
