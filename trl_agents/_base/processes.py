"""How further processes are started."""

import multiprocessing
import sys

# TorchRL makes "spawn" the default, which takes seconds and runs the user's script again.
PROCESSES = (
    multiprocessing.get_context("fork")
    if sys.platform == "linux"
    else multiprocessing.get_context("spawn")
)
