"""Reads LiteLLM's config and exports, and puts them in Saltgate's terms."""
