"""Tenants, prices, usage and money, with no HTTP server and no torch.

The packages are layers, listed in pyproject.toml. In a large one, `schemas` has the types, `tables` the SQL
tables, `repository` the queries and `service` the rules. Whoever opens a transaction commits it.
"""
