"""Files that tenants upload, and the batches that run them. Only the gateway reads what a line says."""
