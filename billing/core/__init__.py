"""What every layer uses: exact amounts, time, ids, errors, checks of input, and the database."""
