"""Operator tasks that span several layers: changing tenants and settings, erasing, reconciling."""
