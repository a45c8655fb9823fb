"""Reaches Redis or Valkey: one server, the primary that Sentinel names, or a cluster."""
