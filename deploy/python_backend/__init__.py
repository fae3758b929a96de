"""Generating models for Triton's Python backend."""
