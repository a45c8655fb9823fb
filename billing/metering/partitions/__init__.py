"""On PostgreSQL, records lie in partitions by ranges of id, and so by the time of their arrival."""
