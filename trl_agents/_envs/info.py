"""The numbers that an environment reports, such as "is_success" or a cost."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trl_agents._base.errors import suggestion
from trl_agents._envs.batch import EnvError

AT_THE_END = " at an episode's end"


def entry(info: Any, name: str, slot: int | None = None, when: str = AT_THE_END) -> Any:
    """`name` may lead into nested dicts, as "a.b". `slot` is a row of a vector environment's."""
    if not isinstance(info, Mapping) or not info:
        raise EnvError(f"The environment gave no info{when}, so no '{name}'")
    first, _, rest = (name, "", "") if name in info else name.partition(".")
    if first not in info or (
        slot is not None and f"_{first}" in info and not info[f"_{first}"][slot]
    ):
        known = [str(x) for x in info if x != first and not str(x).startswith("_")]
        advice = f". {suggestion(first, known)[:-1]}" if known else ""
        raise EnvError(f"The info{when} has no '{first}'{advice}")
    if rest and not isinstance(info[first], Mapping):
        raise EnvError(f"The info's '{first}' is no dict, so it has no '{rest}'")
    if rest:
        return entry(info[first], rest, slot, when)
    return info[first] if slot is None else info[first][slot]


def number(info: Any, name: str, slot: int | None = None, when: str = AT_THE_END) -> float:
    if slot is not None and isinstance(info, list):  # from DictInfoToList
        info, slot = info[slot], None
    final = info.get("final_info") if isinstance(info, Mapping) else None  # in same-step mode
    # The rest is of the next episode's reset, but for what a vector wrapper has added.
    added = final and name not in final and name.partition(".")[0] in info.keys() - final.keys()
    value = entry(final if final and not added else info, name, slot, when)
    array = np.asarray(value.numpy(force=True) if hasattr(value, "detach") else value)
    if array.size != 1 or array.dtype.kind not in "biuf" or not math.isfinite(array.item()):
        raise EnvError(f"The info's '{name}' is {value!r}, not one finite number")
    return float(array.item())
