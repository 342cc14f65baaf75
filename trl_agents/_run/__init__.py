"""`train` and `resume`: the stateful loop around the pure step, with logs and evaluations."""
