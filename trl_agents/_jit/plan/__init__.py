"""From a graph to calls on fixed buffers, and the check of those against the graph."""
