"""`trl-agents compare`"""

import json
from dataclasses import dataclass
from pathlib import Path

import tyro

from trl_agents._base.errors import InputError
from trl_agents._cli.flags import parse


@dataclass
class Options:
    """Compare final scores on each task, and across tasks: the interquartile mean of normalised
    scores, performance profiles, and the probability of improvement, with 95% intervals."""

    dirs: tyro.conf.Positional[list[Path]]
    """Run folders, or folders that hold some, such as a sweep's."""
    out: tyro.conf.UseAppendAction[tuple[Path, ...]] = ()
    """Also write the figure (.png, .svg, .pdf), the tables (.md, .tex) or each seed's score (.csv).
    May be repeated."""
    reference: Path | None = None
    """A CSV file with the columns env, low and high: the scores that count as 0 and 1."""
    y: str | None = None
    """A column of metrics.csv. By default eval_return or, if a run lacks that, return."""
    json: bool = False
    """Print JSON, and nothing else, on standard output."""


def main(arguments: list[str]) -> None:
    options, _ = parse(Options, "compare", arguments)
    if not options.dirs:
        raise InputError("Give at least one run folder.")

    from trl_agents._tools.compare.comparison import compare
    from trl_agents._tools.compare.display import check_out

    read = [path.expanduser().resolve() for path in [options.reference] if path]
    for path in options.out:
        check_out(path)
        if path.expanduser().resolve() in read:
            raise InputError(f"--out would overwrite the reference scores in {path}.")
    found = compare(*options.dirs, y=options.y, reference=options.reference)
    print(json.dumps(found.results, indent=2) if options.json else found)
    for path in options.out:
        found.save(path)
