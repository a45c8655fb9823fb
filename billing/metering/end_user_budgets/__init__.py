"""Monthly budgets that a tenant gives its end users: a default for all, and others for single ones."""
