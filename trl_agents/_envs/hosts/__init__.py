"""Batches of environments that write into fixed arrays."""
