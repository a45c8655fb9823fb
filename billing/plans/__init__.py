"""What a tenant pays for a month beside its usage, and since when."""
