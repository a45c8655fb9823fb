"""Whether a model will fit this host, worked out before its weights are downloaded."""
