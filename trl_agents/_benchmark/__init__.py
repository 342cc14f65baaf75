"""Our agents beside stock TorchRL and Stable-Baselines3, on the same work."""
