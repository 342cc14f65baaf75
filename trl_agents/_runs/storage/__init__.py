"""The files of a run: written atomically, checked when read, and never executed."""
