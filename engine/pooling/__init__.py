"""Embedding and reranking models: one pass over each input, pooled into a vector or a score."""
