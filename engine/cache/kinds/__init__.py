"""The kinds of cache that a layer can declare. Each hands out pages from a pool of its own."""
