"""What a comparison finds. These are plain dicts of JSON values."""

from typing import TypedDict


class Score(TypedDict):
    env: str
    method: str
    seed: int
    steps: int
    score: float
    normalized: float | None  # None if its cell has no figure
    diverged: bool


class Interval(TypedDict):
    """A 95% interval, or None where it would rest on one seed."""

    low: float | None
    high: float | None


class Cell(Interval):
    """One method on one task. It has no figure if a run is unfinished, or their steps differ."""

    env: str
    method: str
    seeds: int
    steps: int | None
    iqm: float | None


class Overall(Interval):
    method: str
    iqm: float


class Improvement(Interval):
    method: str
    over: str
    probability: float


class Level(Interval):
    """The `share` of a method's seeds whose normalised score is `above` this."""

    above: float
    share: float


class Results(TypedDict):
    column: str  # of the metrics
    scores: list[Score]
    cells: list[Cell]
    tasks: list[str]  # those on which every method has a figure. The rest are over these.
    overall: list[Overall]
    improvement: list[Improvement]
    profiles: dict[str, list[Level]]
    notes: list[str]
