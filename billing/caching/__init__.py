"""Cache leases: what they cover, which class each prompt token is therefore billed in, and their records."""
