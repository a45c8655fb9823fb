"""One durable record for each request, and the rollups that reports read."""
