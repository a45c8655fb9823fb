"""OpenAI's Chat Completions, Completions, Responses, and usage and costs."""
