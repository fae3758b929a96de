"""`convert trace`: capturing a PyTorch model as TorchScript, and auditing the result."""
