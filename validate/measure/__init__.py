"""Sending the data through the models, and measuring how their outputs differ."""
