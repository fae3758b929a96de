"""`validate lint`: checks for what Triton would refuse to load, or would serve incorrectly."""
