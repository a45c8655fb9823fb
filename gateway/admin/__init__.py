"""The operator API, and each tenant's view of its own account."""
