"""Simulating FP16 on a TorchScript model, on any machine."""
