"""Building a PyTorch model from its source and weights, and calling it with flat tensors."""
