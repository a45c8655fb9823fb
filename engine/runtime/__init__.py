"""Runs the scheduler's steps through the model on a device."""
