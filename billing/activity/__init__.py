"""How fast requests were answered, and which were refused. No money depends on it."""
