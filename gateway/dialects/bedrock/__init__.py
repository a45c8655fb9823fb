"""Bedrock's Converse, and InvokeModel with an Anthropic body."""
