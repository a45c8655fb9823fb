"""Forms as data, so that each one keeps what was typed and names its mistakes in the same way."""
