"""Audio clips, as the inputs of a speech model."""
