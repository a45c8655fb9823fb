"""Usage by end user and by tag."""
