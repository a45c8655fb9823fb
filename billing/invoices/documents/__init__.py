"""Invoices, statements and credit notes for people to read."""
