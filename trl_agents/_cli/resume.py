"""`trl-agents resume`"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from trl_agents._cli.flags import flags_for, parse
from trl_agents._cli.report import report
from trl_agents._settings.run import ADJUSTABLE, RunSettings


@dataclass
class Options:
    """Finish a run, or extend it to --steps in all."""

    dir: tyro.conf.Positional[Path]
    """The run folder."""
    checkpoint: str = "latest"
    """latest, step:N or episode:N. An older one needs --out."""
    out: Path | None = None
    """Continue in this new folder, and leave the old one as it is."""
    changed_code: bool = False
    """Continue even if the run's code has been edited."""


def main(arguments: list[str]) -> None:
    flags = flags_for(RunSettings.schema(), ADJUSTABLE, dict.fromkeys(ADJUSTABLE, "the run's own"))
    options, given = parse(Options, "resume", arguments, flags)

    from trl_agents._run.resume import resume

    report(
        resume(
            options.dir,
            checkpoint=options.checkpoint.lower(),
            out=options.out,
            changed_code=options.changed_code,
            **given,
        )
    )
