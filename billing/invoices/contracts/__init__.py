"""Entering and correcting commitments and fixed charges, and how far a tenant has come with them."""
