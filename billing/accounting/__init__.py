"""Reports for an accountant. They follow from the ledger and issued invoices, so the past never changes."""
