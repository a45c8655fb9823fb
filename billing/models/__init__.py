"""The models that are served: their definitions, and how their members were last seen."""
