"""From a graph without loops to Inductor's kernels: rewrites, options and the cache."""
