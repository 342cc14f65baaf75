"""TorchRL's modules and losses as pure functions, and every patch of TorchRL."""
