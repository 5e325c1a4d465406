"""Where a step is measured and decided: the CPU, a CUDA device, or torch's operators."""
