"""Dated, immutable prices, and the one function that turns tokens into money."""
