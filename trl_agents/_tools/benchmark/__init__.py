"""Our agents beside stock TorchRL and other libraries, on the same work."""
