"""Usage and invoices as files, written a batch at a time, so that their size costs no memory."""
