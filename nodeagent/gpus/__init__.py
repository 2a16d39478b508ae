"""A host's GPUs, real or simulated. Only the sampler's child process imports `nvml` and `xids`, and so pynvml."""
