"""Signing in through an OpenID provider: the operator's, or a tenant's own."""
