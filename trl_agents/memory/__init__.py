"""Where transitions wait: written from NumPy, and read inside the compiled step."""
