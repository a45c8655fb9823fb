"""What tenants store with the gateway: responses, files and batches."""
