"""An append-only log of what operators did."""
