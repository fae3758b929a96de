"""Turning measurements and tolerances into checks, and checks into a verdict."""
