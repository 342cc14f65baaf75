"""Whole jobs, as Python and the command line both ask for them."""
