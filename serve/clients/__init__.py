"""Talking to a running Triton server, over HTTP or gRPC."""
