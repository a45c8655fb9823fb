"""Decides what each step computes. Plain Python: it knows no model and no tensor."""
