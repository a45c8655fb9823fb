"""Prices from a CSV file, as spreadsheets save it."""
