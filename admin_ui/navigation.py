from typing import NamedTuple

from saltgate.billing.users.schemas import User


class MenuEntry(NamedTuple):
    """A link in the menu. `section` names its icon, and is what a page says that it belongs to."""

    section: str
    label: str
    path: str


_TRAFFIC = [
    MenuEntry("overview", "Overview", "/"),
    MenuEntry("usage", "Usage", "/usage"),
    MenuEntry("requests", "Requests", "/requests"),
]
_INVOICES = MenuEntry("invoices", "Invoices", "/invoices")
_PAYMENTS = MenuEntry("payments", "Payments", "/payments")
_ACCOUNTING = MenuEntry("accounting", "Accounting", "/accounting")
_PLAYGROUND = MenuEntry("playground", "Playground", "/playground")
_SNIPPETS = MenuEntry("snippets", "Connect", "/connect")


def menu_for(user: User) -> dict[str, list[MenuEntry]]:
    """A user's menu, by heading."""
    if user.tenant_id:
        summary, contract, keys, budgets, balance, alerts, cache, users = tabs_for(user.tenant_id)
        return {
            "": [*_TRAFFIC, cache],
            "Billing": [
                MenuEntry("prices", "Prices", "/prices"),
                _INVOICES,
                _PAYMENTS,
                _ACCOUNTING,
                balance,
                alerts,
                summary,
                contract,
            ],
            "Build": [keys, budgets, _SNIPPETS, _PLAYGROUND, users],
        }
    return {
        "": [*_TRAFFIC, MenuEntry("cache", "Cache", "/cache")],
        "Business": [
            MenuEntry("models", "Models", "/models"),
            MenuEntry("tenants", "Tenants", "/tenants"),
            MenuEntry("sign-ups", "Sign-ups", "/sign-ups"),
            MenuEntry("prices", "Pricing", "/prices"),
            MenuEntry("margins", "Margins", "/margins"),
            MenuEntry("plans", "Plans", "/plans"),
            _INVOICES,
            _PAYMENTS,
            _ACCOUNTING,
        ],
        "Build": [_PLAYGROUND, _SNIPPETS],
        "System": [
            MenuEntry("health", "Health", "/health"),
            MenuEntry("mail", "Mail", "/mail"),
            MenuEntry("audit", "Audit log", "/audit"),
            MenuEntry("users", "Operators", "/users"),
            MenuEntry("settings", "Settings", "/settings"),
        ],
    }


def tabs_for(tenant_id: str) -> list[MenuEntry]:
    """A tenant's own pages: tabs for the operator, and part of the menu in the portal."""
    base = f"/tenants/{tenant_id}"
    return [
        MenuEntry("plans", "Plan and limits", base),
        MenuEntry("contract", "Contract", f"{base}/contract"),
        MenuEntry("keys", "API keys", f"{base}/keys"),
        MenuEntry("budgets", "Budgets", f"{base}/budgets"),
        MenuEntry("balance", "Balance", f"{base}/balance"),
        MenuEntry("alerts", "Alerts", f"{base}/alerts"),
        MenuEntry("cache", "Cache", f"{base}/cache"),
        MenuEntry("users", "Users", f"{base}/users"),
    ]
