"""The rows that a resumed run takes over from its `metrics.csv`."""

from trl_agents._base.errors import notify
from trl_agents._runs.population import Member
from trl_agents._runs.storage.metrics import Metrics, Row


def earlier_rows(metrics: Metrics, columns: list[str], members: list[Member]) -> list[Row]:
    """With the run's `columns`, then those that the user has added."""
    rows = metrics.rows(columns, needed=["member"] * (len(members) > 1))
    known = [{"member": k, "seed": m.seed, **m.settings} for k, m in enumerate(members)]
    lacking = [name for name in columns if name not in (*metrics.columns, *known[0])]
    if rows and lacking:
        notify(
            f"{metrics.path} lacks {', '.join(lacking)}, which its earlier rows will go without."
        )
    by_index, blank = dict(enumerate(known)), dict.fromkeys(columns)
    return [blank | by_index.get(row.get("member") or 0, {}) | row for row in rows]


def keep_what_was_added(metrics: Metrics, columns: list[str], last_kept: int) -> None:
    """Rows after the checkpoint are logged anew, and nothing would bring back the user's cells."""
    later = [row for row in metrics.rows(()) if row["step"] > last_kept]
    added = [name for name in metrics.columns if name not in columns]
    if noted := [f"'{name}'" for name in added if any(row[name] for row in later)]:
        metrics.keep_a_copy(
            f"The rows after step {last_kept:,} are logged anew, without your {', '.join(noted)}."
        )
