"""Replicas of one model on other machines: which one a request goes to, and its way through them."""
