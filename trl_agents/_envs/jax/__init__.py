"""Environments that are written in JAX, translated into torch."""
