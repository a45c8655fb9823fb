"""Keeps a reply to a JSON schema or to tool calls, with llguidance. No torch."""
