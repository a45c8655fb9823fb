"""What tests and benchmarks both stand on: throw-away servers and tiny models."""
