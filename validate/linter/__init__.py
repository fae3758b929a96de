"""`validate lint`: finding what Triton would refuse to load, or serve wrongly."""
