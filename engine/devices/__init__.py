"""The machine's processors and memory, and where on them a model runs."""
