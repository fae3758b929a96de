"""Working out how much error a sound candidate may show."""
