"""The alerts that a tenant sets for itself, and their delivery by mail or webhook."""
