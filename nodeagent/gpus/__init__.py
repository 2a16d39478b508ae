"""A host's GPUs, real or simulated. Only the sampler's child process imports the modules that use pynvml."""
