"""Loading, running and editing TorchScript."""
