"""How the operator bills. It is kept in the database, so that all replicas and commands agree."""
