"""A whole database, copied out of and into either kind: backup, restore and move."""
