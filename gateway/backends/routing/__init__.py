"""Sends a prompt where its prefix is cached, for replicas on Ray and for the members of a model alike."""
