"""The list of models, as OpenAI, Anthropic and OpenRouter have it."""
