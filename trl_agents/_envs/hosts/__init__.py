"""Environments that live in Python, stepped in batches that write into fixed arrays."""
