"""From a checkpoint's files to the products that a model runs."""
