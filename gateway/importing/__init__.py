"""Brings in the models, tenants and keys of another gateway."""
