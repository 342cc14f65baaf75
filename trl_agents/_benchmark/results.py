"""What a benchmark finds. These are plain dicts of JSON values."""

from typing import NotRequired, TypedDict


class Measured(TypedDict, total=False):
    """One contender. If it was left out, it has only `skipped`, which says why."""

    skipped: str
    peak_megabytes: float
    rounds: list[float]  # steps a second in each of its turns
    steps_per_second: float  # the median of those
    times_torchrl: float
    share_of_floor: float
    scores: list[float]  # a mean greedy return for each seed


class Machine(TypedDict):
    processor: str
    threads: int
    device: str
    torch: str
    torchrl: str
    gymnasium: str


class Floor(TypedDict):
    """The least that one step could cost."""

    flops: float
    gflops: float  # the best rate measured
    matrix: float  # seconds
    env: float  # seconds


class WholeProcess(TypedDict):
    """Seconds from the command to the prompt."""

    steps: int
    settings: str
    cold: float
    warm: float
    stable_baselines3: NotRequired[float]


class Result(TypedDict):
    """One workload. The parts that were skipped are absent."""

    workload: str
    machine: Machine
    contenders: dict[str, Measured]
    floor: NotRequired[Floor]
    score_steps: NotRequired[int]
    whole_process: NotRequired[WholeProcess | None]
