"""An engine among other processes: the ranks of tensor parallelism, and KV transfer between engines."""
