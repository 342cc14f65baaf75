"""Joins Inductor's kernels, and the loops around them, into machine code for the CPU."""
