"""What caching has saved a tenant, and which TTL would have been cheapest."""
