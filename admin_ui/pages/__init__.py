"""One module for each part of the console. A page is a function with `@view`, which `site.py` finds."""
