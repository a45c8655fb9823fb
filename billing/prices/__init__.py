"""The meters, dated and immutable prices and discounts, and the rate cards that turn usage into money."""
