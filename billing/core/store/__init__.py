"""The database under all of billing: connections, transactions and column types."""
