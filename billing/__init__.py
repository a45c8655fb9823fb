"""Tenants, prices, usage and money. No HTTP and no torch."""
