"""Embeddings as OpenAI has them, and reranking in the form that Cohere, Jina and vLLM share."""
