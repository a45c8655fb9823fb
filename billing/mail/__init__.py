"""Mail: queued with the change that calls for it, and sent over SMTP from the outbox."""
