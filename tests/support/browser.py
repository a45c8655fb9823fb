"""A tab in Chromium that notes every error, and is worked with the keyboard alone."""

from axe_playwright_python.base import AXE_SCRIPT

from tests.support.console import PASSWORD

WIDE, PHONE = {"width": 1280, "height": 900}, {"width": 390, "height": 844}

_MOST_TABS = 250
# The fewest presses of Tab that could lead to an element, so that they can be sent together. 0 on it.
_STOPS_TO = """target => {
const start = document.activeElement;
if (start === target) return 0;
if (start === document.body) return 1;
const follows = (first, second) => first.compareDocumentPosition(second) & Node.DOCUMENT_POSITION_FOLLOWING;
const isOnTheWay = one => follows(start, one) && (follows(one, target) || follows(target, start));
const isStop = one => one.tabIndex >= 0 && one.checkVisibility({ visibilityProperty: true });
const controls = "a[href], summary, :is(button, select, textarea, input:not([type=radio])):enabled";
return 1 + [...document.querySelectorAll(controls)].filter(isOnTheWay).filter(isStop).length;
}"""
# Code and fields may scroll sideways. Whatever else overflows is cut, or covers its neighbour.
_LAYOUT_FAULTS = """
const mayScroll = "pre.code, .plot, .unseen, .stacks > thead, input, select, textarea";
const isShown = one => one.checkVisibility() && !one.closest(mayScroll);
const holdsText = one => one.matches("th, td, dd, .stat") || getComputedStyle(one).overflowX != "visible";
const isClipped = one => one.scrollWidth > one.clientWidth + 1 && holdsText(one) && isShown(one);
const isHidden = one => !one.checkVisibility() && one.textContent.trim() && isShown(one.closest("table"));
const named = (fault, selector, has) =>
    [...document.querySelectorAll(selector)].filter(has).map(one => [fault, one.outerHTML.slice(0, 160)]);
const layout = [
    ...named("too wide", "html", one => one.scrollWidth > innerWidth),
    ...named("clipped", "main *", isClipped),
    ...named("hidden", "tbody :is(th, td), tfoot :is(th, td)", isHidden),
];
"""
# As a script of each later page, it is sent and compiled once for the tab. It runs only where it is wanted.
_OFFER_AXE = f"window.loadAxe = function () {{ {AXE_SCRIPT}\n}};"
_FAULTS = f"""async () => {{
if (!window.axe) loadAxe();
{_LAYOUT_FAULTS}
const {{ violations }} = await axe.run({{ resultTypes: ["violations"] }});
return [...violations.map(one => [one.id, one.nodes[0].html]), ...layout];
}}"""


class Tab:
    def __init__(self, context, server):
        self.page, self.errors, self._server = context.new_page(), [], server
        self._has_axe = False
        self.page.on(
            "console",
            lambda message: message.type in ("error", "warning") and self.errors.append(message.text),
        )
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on(
            "request", lambda request: request.url.startswith(server.url) or self.errors.append(request.url)
        )

    def open(self, path):
        return self.page.goto(f"{self._server.url}/console{path}")

    def join(self, link, email=None):
        self.page.goto(link)
        if email:
            self.type("Email", email)
        self.type("New password", PASSWORD)
        self.type("New password, again", PASSWORD)
        with self.page.expect_navigation():
            self.page.keyboard.press("Enter")

    def reach(self, element):
        handle, presses = element.element_handle(), 0
        while stops := handle.evaluate(_STOPS_TO):
            assert (presses := presses + stops) <= _MOST_TABS, f"the Tab key does not reach {element}"
            self.page.keyboard.press("+".join(["Tab"] * stops))
        assert handle.evaluate("element => getComputedStyle(element).outlineStyle") != "none"

    def press(self, name):
        """A link, a button or a summary."""
        by_role = (self.page.get_by_role(role, name=name, exact=True) for role in ("link", "button"))
        self.reach(next(by_role).or_(next(by_role)).or_(self.page.locator("summary", has_text=name)).last)
        self.page.keyboard.press("Enter")

    def follow(self, *names):
        for name in names:
            with self.page.expect_navigation():
                self.press(name)

    def click(self, *names):
        """Like `follow` but with the mouse, which is several times faster."""
        for name in names:
            link, button = (self.page.get_by_role(role, name=name, exact=True) for role in ("link", "button"))
            with self.page.expect_navigation():
                link.or_(button).last.click()

    def fill(self, label, text):
        self.page.get_by_label(label, exact=True).fill(text)

    def type(self, label, text):
        self.reach(self.page.get_by_label(label, exact=True))
        self.page.keyboard.press("Control+A")
        self.page.keyboard.insert_text(text)

    def choose(self, label, option):
        self.reach(self.page.get_by_label(label, exact=True))
        self.page.keyboard.type(option)

    def download(self, name):
        with self.page.expect_download() as download:
            self.press(name)
        return download.value.suggested_filename, download.value.path().read_bytes()

    def stat(self, label):
        return self.page.locator(".stat", has=self.page.locator("dt").get_by_text(label, exact=True)).locator(
            ".value"
        )

    def figure(self, label):
        return self.stat(label).locator("data").get_attribute("value")

    def rows(self, table):
        """Each row's heading, and the exact figures in it."""
        rows = self.page.get_by_role("region", name=f"Table: {table}", exact=True).locator(
            "tbody tr, tfoot tr"
        )
        return rows.evaluate_all(
            "rows => rows.map(row => [row.querySelector('th').innerText.split('\\n')[0].trim(), "
            "...[...row.querySelectorAll('td data')].map(one => one.value)])"
        )

    def faults(self):
        """What axe-core finds, and whatever is wider than the screen, clipped or left out of a table."""
        if not self._has_axe:
            self.page.add_init_script(_OFFER_AXE)
            self.page.evaluate(f"() => {{ {_OFFER_AXE} }}")
            self._has_axe = True
        return self.page.evaluate(_FAULTS)

    def layout_faults(self):
        return self.page.evaluate(f"() => {{ {_LAYOUT_FAULTS} return layout; }}")
