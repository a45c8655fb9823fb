"""Keeps part of a model's weights off its device."""
