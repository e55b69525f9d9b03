"""The route "experts"."""
