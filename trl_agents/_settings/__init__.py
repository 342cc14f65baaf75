"""Settings, their checks and their files. Nothing here imports torch, so `--help` is quick."""
