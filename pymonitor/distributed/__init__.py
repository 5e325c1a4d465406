"""Which ranks share a verdict, and the one message that they add up."""
