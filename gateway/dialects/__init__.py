"""Wire formats. Each translates to the neutral request and from its events, and counts nothing itself."""
