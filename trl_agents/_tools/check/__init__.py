"""`check`: looks for mistakes in a composed agent."""
