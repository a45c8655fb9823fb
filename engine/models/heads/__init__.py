"""Draft heads: a layer or a few that predict further tokens from the hidden states of a model."""
