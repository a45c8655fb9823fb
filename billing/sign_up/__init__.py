"""Sign-up: from the address that a stranger types to the link that opens an account."""
