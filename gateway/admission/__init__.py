"""Rate limits, concurrency slots, holds on money and cache leases: one interface, in memory and on Redis."""
