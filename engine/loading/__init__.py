"""Loads a model, sizes its caches and assembles an engine."""
