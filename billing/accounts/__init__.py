"""Tenants, their API keys, limits and plans, the operator's key and settings, and the audit log."""
