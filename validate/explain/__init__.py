"""Explaining a failed comparison: its likely cause, and the stage that introduced it."""
