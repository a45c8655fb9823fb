"""Checks and times the GPU path. It needs only the engine, and makes its own random weights."""
