"""`metrics.csv` as a spreadsheet saves it, and what `plot` makes of a run."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.objectives import LossModule

import trl_agents as ta
from trl_agents._tools.benchmark import display

from helpers import metrics_of, small

METRICS = Path("run/metrics.csv")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run of 35 steps, and the same one extended to 50."""
    root = tmp_path_factory.mktemp("trained")
    settings = {
        "warmup": 30,
        "batch_size": 4,
        "backend": "eager",
        "eval_every": 0,
        "log_every": 10,
        "seeds": 2,
    }
    for name, steps in (("short", 35), ("long", 50)):
        ta.train(small("dqn"), "CartPole-v1", out=root / name, steps=steps, **settings)
    return root


@pytest.fixture
def table(trained, cli):
    shutil.copytree(trained / "short", "run")
    return list(csv.reader(METRICS.read_text().splitlines()))


def saved(table, encoding="utf-8", **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(table)
    return text.getvalue().encode(encoding)


def without(table, name):
    column = table[0].index(name)
    return [row[:column] + row[column + 1 :] for row in table]


RESAVED = {
    "newest first": lambda t: saved([t[0], *t[:0:-1]]),
    "no last line end": lambda t: saved([t[0], *t[:0:-1]]).rstrip(),
    "semicolons": lambda t: saved(t, delimiter=";"),
    "unicode text": lambda t: saved(t, "utf-16", delimiter="\t"),
    "capitals": lambda t: saved([[f"{name.upper()} " for name in t[0]], *t[1:]]),
    "blank rows": lambda t: saved([t[0], [""] * len(t[0]), *t[1:], [" "]], lineterminator="\r"),
}


@pytest.mark.slow(but=["newest first"])
@pytest.mark.parametrize("form", RESAVED)
def test_a_resaved_file_plots_and_resumes_as_the_clean_one(cli, table, trained, form):
    pytest.importorskip("scipy")
    clean = cli("plot run --y episodes --out p.svg")
    METRICS.write_bytes(RESAVED[form](table))
    assert cli("plot run --y episodes --out p.svg") == clean
    assert cli("resume run --steps 50")[::2] == (0, "")
    assert metrics_of(Path("run")) == metrics_of(trained / "long")


def test_an_added_column_outlives_a_resume(cli, table, trained):
    notes = ["note", "café", "007", *[""] * 5, "off the schedule"]
    edited = saved([[note, *row] for note, row in zip(notes, table, strict=True)], "cp1252")
    METRICS.write_bytes(edited)
    status, _, errors = cli("resume run --steps 50")
    assert (status, "without your 'note'" in errors) == (0, True)
    assert Path("run/metrics-1.csv").read_bytes() == edited
    rows = list(csv.DictReader(METRICS.read_text("cp1252").splitlines()))
    assert [row.pop("note") for row in rows] == ["café", "007", *[""] * 8]
    assert [row | {"seconds": None} for row in rows] == metrics_of(trained / "long")


@pytest.mark.parametrize("name", ["step", "member", "seed", "seconds"])
def test_a_removed_column_is_named(cli, table, name):
    pytest.importorskip("matplotlib")
    METRICS.write_bytes(edited := saved(without(table, name)))
    status, _, errors = cli("plot run --x time --out p.svg")
    assert (status, f"no column '{name}'" in errors or f"has no '{name}'" in errors) == (2, True)
    status, _, errors = cli("resume run --steps 50")
    if name in ("step", "member"):
        assert (status, name in errors, METRICS.read_bytes()) == (2, True, edited)
    else:  # a member's seed is known
        assert (status, "lacks seconds" in errors) == (0, name == "seconds")
        assert [row["seed"] for row in metrics_of(Path("run"))] == ["0", "1"] * 5


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: [*t, t[1]], "line 10 repeats"),
        (lambda t: [t[0], [*t[1][:-1], "0,5"], *t[2:]], "line 2 has '0,5' for seconds"),
        (lambda t: [["My run"], *t], "first line must name the columns"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(cli, table, change, words):
    METRICS.write_bytes(edited := saved(change(table)))
    status, _, errors = cli("resume run --steps 50")
    assert (status, words in errors, METRICS.read_bytes()) == (2, True, edited)


def write_run(folder, scores, config='agent = "dqn"\nenv = "A-v0"\n'):
    """`scores` is [seeds, steps]."""
    Path(folder).mkdir()
    Path(folder, "config.toml").write_text(config)
    rows = [[t, k, k, x] for t, row in enumerate(np.transpose(scores)) for k, x in enumerate(row)]
    Path(folder, "metrics.csv").write_bytes(saved([["step", "member", "seed", "return"], *rows]))


def test_text_stays_text_in_a_plot_and_its_table(cli):
    matplotlib = pytest.importorskip("matplotlib")
    for name, note in (("a", "$a_b_c$"), ("b", r"\u001b[2J")):
        config = f'agent = "_mine:dqn"\nenv = "$A_b_c$"\n[env_kwargs]\nnote = "{note}"\n'
        write_run(name, [[0, 1]], config)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        status, out, _ = cli("plot a b --out p.svg")
    assert (status, "$a_b_c$" in out, "\x1b" in out) == (0, True, False)
    for text in (">$A_b_c$<", "_mine:dqn env_kwargs={'note':'$a_b_c$'}"):
        assert text in Path("p.svg").read_text()
    write_run("c", [[0, 1]], 'agent = "dqn"\nenv = "A\\u001b[2J"')
    assert r"A\x1b[2J" in cli("plot c --out p.svg")[1]


def test_text_stays_text_in_the_benchmarks_table_and_chart(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    row = {"steps_per_second": 1, "rounds": [1], "peak_megabytes": 1}
    result = {
        "workload": "dqn on [/b] $a_b_c$ :smile:",
        "contenders": {"trl-agents": row},
        "machine": {"processor": "x", "threads": 1},
    }
    display.print_table(result)
    assert result["workload"] in capsys.readouterr().out
    display.draw_chart([result], tmp_path / "chart.svg")
    assert result["workload"] in (tmp_path / "chart.svg").read_text()


def test_a_name_in_a_csv_file_is_no_formula(tmp_path):
    class Loss(LossModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, batch):
            loss = self.net(batch)["y"].square().mean()
            return TensorDict({"loss": loss, "-log_p": loss.detach()})

    net = TensorDictModule(torch.nn.Linear(2, 1), ["sample"], ["y"])
    agent = ta.compose(policy=net, loss=Loss(net), optimizer=ta.optim.adam(), weights="keep")
    data = torch.ones(4, 2)
    first = ta.train(agent, data, steps=1, log_every=1, backend="eager", out=tmp_path).metrics[0]
    assert float(metrics_of(tmp_path)[0]["'-log_p"]) == first["-log_p"]
    assert ta.resume(tmp_path, agent, data, steps=2).metrics[0] == first


@pytest.mark.slow(but=["2"])
@pytest.mark.parametrize("seeds", [2, 3, 5, 9])
def test_the_band_of_a_few_seeds_covers_the_truth_and_warns(cli, monkeypatch, seeds):
    axes, covered = pytest.importorskip("matplotlib.axes").Axes, []
    monkeypatch.setattr(
        axes, "fill_between", lambda _, x, low, high, **style: covered.extend(low * high < 0)
    )
    for k, scores in enumerate(np.random.default_rng(0).normal(size=(4, seeds, 200))):
        write_run(f"run{k}", scores, f'agent = "dqn"\nenv = "A-v0"\nlr = {k + 1}')
    errors = cli("plot . --out p.svg")[2]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.025)
    assert "Below 10 seeds" in errors
    assert "Below 10 seeds" in Path("p.svg").read_text()


def test_a_plot_names_its_curves_by_what_was_trained(cli, table):
    pytest.importorskip("scipy")
    shutil.copytree("run", "copy")
    config = Path("copy/config.toml")
    config.write_text(config.read_text().replace("gamma = 0.99", "gamma = 0.5"))
    status, out, _ = cli("plot run copy --out p.svg")
    assert (status, "gamma" in out) == (0, False)
