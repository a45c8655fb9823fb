"""The meters, dated and immutable prices, and the rate cards that turn usage into money."""
