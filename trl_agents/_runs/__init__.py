"""The shell around a pure run: training, resuming, evaluating, run folders, sweeps and plots."""
