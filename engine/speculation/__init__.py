"""Speculative decoding: one step of the model verifies several draft tokens. The output does not change."""
