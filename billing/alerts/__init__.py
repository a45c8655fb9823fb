"""What an operator wants to hear of at once, kept in a list and sent to a URL."""
