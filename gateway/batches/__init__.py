"""OpenAI's Files and Batches."""
