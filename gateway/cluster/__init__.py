"""Engines on Ray, which places them and starts them again. No request passes through it."""
