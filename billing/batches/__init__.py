"""Files that tenants upload, and the batch jobs that run them. What a line says is the gateway's business."""
