"""The processors, memory and GPUs that this process may use."""
