"""The kinds of cache that a layer can declare. Each hands out pages from a pool of its own."""

from typing import Literal

CacheKind = Literal["full", "window", "state"]
"""What a layer keeps: something for every token, that for its latest tokens, or one recurrent state."""
