"""Which replicas of each model there should be, and how each was last seen."""
