"""The console for operators, and the portal for tenants: the same pages, with another scope."""
