"""The models that a worker serves now: their members, how well those are, and changes to them."""
