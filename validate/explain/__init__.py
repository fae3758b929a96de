"""Step 5 of `compare`, explain: a failure's likely cause, and the stage that introduced it."""
