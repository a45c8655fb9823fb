"""An append-only, double-entry account of every change to a balance."""
