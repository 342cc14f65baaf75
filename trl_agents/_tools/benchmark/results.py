"""What a benchmark finds. These are plain dicts of JSON values."""

from typing import NotRequired, TypedDict


class Difference(TypedDict):
    """With a 95% interval."""

    mean: float
    low: float
    high: float


class Curves(TypedDict):
    steps: list[int]
    seconds: list[float]  # compiling included
    returns: list[list[float]]  # a row of mean greedy returns for each seed


class Measured(TypedDict, total=False):
    """One contender. If it was left out, it has only `skipped`, which says why."""

    skipped: str
    environment: str  # pure, Gymnasium, ALE, PettingZoo or C++
    precision: str
    without: list[str]  # settings that only we ran with
    log_every: int  # only ours log
    peak_megabytes: float
    rounds: list[float]  # steps a second in each of its turns
    steps_per_second: float  # the median of those
    times_torchrl: float  # of the fastest TorchRL
    times_torchrl_float32: float  # where TorchRL also ran in a lower precision
    times_rltools: float  # of RLtools in C++ for a pure environment, and otherwise on Gymnasium
    times_original: float  # of ours on the original of a pure environment
    times_one_thread: float
    share_of_floor: float
    scores: list[float]  # the final mean greedy return of each seed
    score_difference: Difference  # from TorchRL's
    steps_to_target: int  # where its mean curve first reaches the target, if it does
    seconds_to_target: float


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
    env: float  # seconds, for an environment that isn't pure


class Process(TypedDict):
    """Seconds from `trl-agents train` to the prompt, with an empty compile cache and a full one."""

    cold: float
    warm: float


class FirstUpdate(TypedDict):
    """Seconds from that command to the first row of metrics that has an update."""

    cold: float
    new_width: NotRequired[float]  # with a full cache, and each hidden layer 16 units wider
    warm: float


class WholeProcess(TypedDict):
    """`cold` and `warm` are for the original environment, if there is one."""

    steps: int
    settings: str
    hidden: NotRequired[list[int]]
    batch_size: NotRequired[int]
    updates: int  # as the run logged them: one for each rollout, or each batch from replay
    cold: NotRequired[float]
    warm: NotRequired[float]
    pure: NotRequired[Process]
    first_update: NotRequired[FirstUpdate]  # on the environment that was named
    stable_baselines3: NotRequired[float]
    stable_baselines3_updates: NotRequired[int]
    stable_baselines3_skipped: NotRequired[str]


class Result(TypedDict):
    """One workload. The parts that were skipped are absent."""

    workload: str
    machine: Machine
    contenders: dict[str, Measured]
    floor: NotRequired[Floor]
    no_floor: NotRequired[str]  # why not
    score_steps: NotRequired[int]
    curves: NotRequired[dict[str, Curves]]
    target_return: NotRequired[float]
    whole_process: NotRequired[WholeProcess | None]
