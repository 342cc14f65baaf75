"""`scan`: loops that stay loops in a graph, with their gradients."""
