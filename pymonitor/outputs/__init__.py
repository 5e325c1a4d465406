"""Where records go besides the sinks: the run's folder, TensorBoard and the progress bar."""
