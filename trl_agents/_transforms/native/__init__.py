"""Plans as machine code for the CPU: kernels and the loops around them, with no Python between."""
