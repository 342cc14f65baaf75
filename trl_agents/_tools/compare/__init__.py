"""Final scores across tasks, by the methods of Agarwal et al. (2021)."""
