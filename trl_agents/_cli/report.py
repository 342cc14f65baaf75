"""What `train` and `resume` print at the end."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trl_agents._runtime.run import Run


def report(run: "Run") -> None:
    print(f"Trained for {run.steps:,} steps on the {run.backend} backend. Saved in {run.out}")
    for index, member in enumerate(run.members):
        rows = [row for row in run.metrics if row["member"] == index]
        greedy = run._checkpoint.facts["last_scores"] or [
            row["eval_return"] for row in run.metrics[-len(run.members) :]
        ]
        training = next(
            (row["return"] for row in reversed(rows) if row["return"] is not None), None
        )
        if index in run.diverged:
            result = f"diverged. {run.diverged[index]}"
        elif greedy and greedy[index] is not None:
            result = f"greedy return {greedy[index]:.1f}"
        else:
            result = (
                "no episode finished" if training is None else f"training return {training:.1f}"
            )
        print(f"{member_label({'seed': member.seed, **member.settings})}: {result}")


def member_label(member: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in member.items())
