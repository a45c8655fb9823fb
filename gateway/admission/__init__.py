"""Rate limits, concurrency slots and holds on money: one interface, in memory and on Redis."""
