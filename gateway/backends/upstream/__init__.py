"""An OpenAI-compatible server, such as vLLM or SGLang, behind our keys, limits and bill."""
