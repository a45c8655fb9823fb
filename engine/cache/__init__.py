"""The paged KV cache: which block of the device holds what, and the tiers that keep blocks beyond it."""
