"""What only the workers know: the requests that are running, and each member's load."""
