"""How a verdict reaches the optimizer."""
