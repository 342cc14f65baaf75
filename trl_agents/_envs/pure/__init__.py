"""Environments that are pure functions: the `Env` class, its checks and its batch."""
