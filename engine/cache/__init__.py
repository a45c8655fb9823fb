"""Bookkeeping of the paged KV cache: which block holds what, and who uses it."""
