"""Tenants, their API keys and cache salts, and the operator key."""
