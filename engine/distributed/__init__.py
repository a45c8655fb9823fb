"""An engine among other processes: the ranks and stages of its model, and KV transfer between engines."""
