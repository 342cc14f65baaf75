"""The shipped agents: each a short recipe over `compose`."""
