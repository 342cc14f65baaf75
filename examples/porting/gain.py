"""Runs `stock.py` and `ported.py` in turns, and prints how many times faster the port is.

Each time is a whole process, with its imports. The first round starts with an empty compile cache.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import tyro


def seconds_for(script: Path, cache: str) -> float:
    variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
    start = perf_counter()
    printed = subprocess.check_output([sys.executable, script], env=variables, text=True)
    seconds = perf_counter() - start
    print(f"{script.name}: {seconds:.1f} s. {printed.splitlines()[-1]}", flush=True)
    return seconds


def main(rounds: int = 3, folder: Path = Path(__file__).parent) -> None:
    """`rounds` counts those after the first."""
    with tempfile.TemporaryDirectory() as cache:
        first, *later = (
            seconds_for(folder / "stock.py", cache) / seconds_for(folder / "ported.py", cache)
            for _ in range(1 + rounds)
        )
    print(f"Gain with an empty compile cache: {first:.2f}")
    if later:
        spread = f"{min(later):.2f} to {max(later):.2f}"
        print(f"Gain afterwards: {statistics.median(later):.2f} ({spread})")


if __name__ == "__main__":
    tyro.cli(main)
