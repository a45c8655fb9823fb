"""What each HTTP worker runs: its catalog, its registration, and the periodic jobs."""
