"""The fault run: an installation under traffic and faults, whose bill must stay exact."""
