"""Step 4 of `compare`, judge: from measurements to checks. Nothing here runs a model."""
