"""The engine's loop, which turns requests into steps and samples into events. It imports no torch."""
