"""Images: how they are decoded, cut into tiles and encoded. Only `towers` imports torch."""
