"""OpenAI's Responses, and their storage."""
