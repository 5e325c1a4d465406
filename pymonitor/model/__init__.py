"""What is measured: named parameters, their gradients and shards, and running statistics."""
