"""Searches over agents, environments, settings and seeds, on this machine or on a cluster."""
