"""Trains an EAGLE-3 head for a model, on replies that the model writes itself."""
