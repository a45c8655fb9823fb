"""Erasing what a tenant has stored, and keeping its books."""
