"""Committing on PostgreSQL without holding locks while the write-ahead log is flushed and replicated.

The transaction commits without waiting, which frees its locks. A second one, which locks nothing, then
commits as the server's `synchronous_commit` says. The log is flushed and replicated in order, so that covers
the first, and all that the first has read. Both go in one request with one end, which no pooler can divide
between two sessions, and no failover between two servers.
"""

SEQUENCE = "commit_wait"  # its value means nothing

WRITE_TO_THE_LOG = f"SELECT setval('{SEQUENCE}', 1)"
"""A commit waits only if its transaction has written to the log. This does so, and locks and leaves no row.

`pg_logical_emit_message` would do as well, but a role may be denied it and have no way to get it.
"""

COMMIT_THEN_WAIT = f"SET LOCAL synchronous_commit = off; COMMIT; {WRITE_TO_THE_LOG}"
