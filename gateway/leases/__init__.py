"""Cache leases at the gateway: which a prompt may read and buy, and what that comes to."""
