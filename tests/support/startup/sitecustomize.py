"""Run first by every Python that a test starts, which finds this folder on its PYTHONPATH."""

import gc

# At the default of 700, a fifth of the time of importing goes to searching for cycles.
gc.set_threshold(50_000)
