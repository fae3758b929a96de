"""`triton-parity check`: converting, serving and comparing all of a project's models."""
