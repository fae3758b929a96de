"""Serving a validated model with PyTriton."""
