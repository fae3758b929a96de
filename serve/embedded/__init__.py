"""The embedded server: NVIDIA's tritonserver binary, run without Docker."""
