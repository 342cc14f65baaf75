"""Finds the Python values that a function can reach, and notices when one changes."""
