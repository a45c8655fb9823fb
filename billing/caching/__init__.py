"""Cache leases: what they cover, what a prompt therefore costs, their records, and advice on them."""
