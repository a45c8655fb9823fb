"""Prompts and replies, which are kept only for a tenant that asks, and only for as long as it says."""
