"""Tenants, their API keys, limits and cache salts, and the operator key."""
