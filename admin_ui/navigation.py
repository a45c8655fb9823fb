from typing import NamedTuple

from billing.users.schemas import User


class Entry(NamedTuple):
    """`section` names its icon, and is what a page says that it belongs to."""

    section: str
    label: str
    path: str


_TRAFFIC = [
    Entry("overview", "Overview", "/"),
    Entry("usage", "Usage", "/usage"),
    Entry("requests", "Requests", "/requests"),
]
_INVOICES = Entry("invoices", "Invoices", "/invoices")
_PLAYGROUND = Entry("playground", "Playground", "/playground")
_SNIPPETS = Entry("snippets", "Connect", "/connect")


def menu_for(user: User) -> dict[str, list[Entry]]:
    """By heading."""
    if user.tenant_id:
        summary, keys, balance, cache, users = tabs_for(user.tenant_id)
        return {
            "": [*_TRAFFIC, cache],
            "Billing": [Entry("prices", "Prices", "/prices"), _INVOICES, balance, summary],
            "Build": [keys, _SNIPPETS, _PLAYGROUND, users],
        }
    return {
        "": [*_TRAFFIC, Entry("cache", "Cache", "/cache")],
        "Business": [
            Entry("tenants", "Tenants", "/tenants"),
            Entry("prices", "Pricing", "/prices"),
            Entry("plans", "Plans", "/plans"),
            _INVOICES,
        ],
        "Build": [_PLAYGROUND, _SNIPPETS],
        "System": [
            Entry("health", "Health", "/health"),
            Entry("audit", "Audit log", "/audit"),
            Entry("users", "Operators", "/users"),
            Entry("settings", "Settings", "/settings"),
        ],
    }


def tabs_for(tenant_id: str) -> list[Entry]:
    """A tenant's own pages: tabs for the operator, and part of the menu in the portal."""
    base = f"/tenants/{tenant_id}"
    return [
        Entry("plans", "Plan and limits", base),
        Entry("keys", "API keys", f"{base}/keys"),
        Entry("balance", "Balance", f"{base}/balance"),
        Entry("cache", "Cache", f"{base}/cache"),
        Entry("users", "Users", f"{base}/users"),
    ]
