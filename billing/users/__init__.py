"""The people who sign in to the console: the operator's staff, and each tenant's."""
