"""Plumbing that knows nothing of routing."""
