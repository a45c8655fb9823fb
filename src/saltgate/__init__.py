"""Saltgate: an LLM gateway with its own inference engine and billing.

In the repository the subpackages are links to the folders at its top level. Building, an editable install and
the type checker all follow them, so each sees one package.
"""
