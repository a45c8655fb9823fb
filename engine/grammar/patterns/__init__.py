"""Translates a caller's regular expressions into those that llguidance compiles, which have no assertions."""
