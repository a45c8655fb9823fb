"""Credit that is given away: it pays for usage before anything else does, until it expires."""
