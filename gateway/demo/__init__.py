"""Synthetic tenants and traffic, billed by the same code as real ones."""
