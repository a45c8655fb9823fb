"""Guesses at the next tokens, which one step of the model checks together. The output does not change."""
