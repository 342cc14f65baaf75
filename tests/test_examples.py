"""Every example, shortened, and all the Python in the README and the docs."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torchrl.collectors import Collector
from torchrl.data import ReplayBuffer
from torchrl.envs import GymEnv
from torchrl.objectives import SACLoss

import trl_agents as ta
from trl_agents._base.naming import SHIPPED_RECIPES
from trl_agents._settings.run import RunSettings
from trl_agents._torch.randomness import KeyedRandomness

ROOT = Path(__file__).parents[1]
PORTING = ROOT / "examples" / "porting"
SHORT = {
    "dqn": {"steps": 1020, "seeds": 2},
    "ddpg_many_envs": {"steps": 1040},
    "ddpg_huber": {"steps": 1020, "env": "Pendulum-v1", "save_every": 2},
    "a2c": {"steps": 200},
    "wgan": {"steps": 2},
    "data_sampler": {"steps": 102, "seeds": 1},
    "data_generator": {"steps": 4, "seeds": 1},
    "dqn_atari": {"steps": 12, "warmup": 4, "max_eval_steps": 5},
    "bicnet": {"steps": 1016, "episodes": 2},
    "predator_prey": {"steps": 1008, "episodes": 2},
    "own_environment": {"steps": 512, "seeds": 2},
    "robot": {"steps": 32, "seeds": 1, "episodes": 1},
    "curriculum": {"steps": 512, "seeds": 1},
    "pure_run": {"rollouts": 4, "seeds": 2},
    "memory": {"steps": 512},
    "hindsight": {"steps": 1024},
    "from_parts": {"steps": 1020},
    "new_loss": {"steps": 1020},
    "collect_gymnasium": {"steps": 40, "warmup": 20},
    "collect_async": {"steps": 20, "frames": 5},
}


EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if path.stem != "digits"]


@pytest.mark.slow(but=["a2c"])
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, capsys, tmp_path_factory, monkeypatch):
    if path.stem == "robot":
        pytest.importorskip("mujoco")
    # A short name, as the path of a collector's socket is limited to about 100 characters.
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("e")))
    runpy.run_path(str(path))["main"](backend="traced", **SHORT[path.stem])
    assert re.search(
        r"(Mean return|Test accuracy|Smallest share).*: \[? *-?\d", capsys.readouterr().out
    )


def has_moved(before, after):
    """Whether each tensor of weights of every member is another, and by more than rounding."""
    members = after.batch_size.numel()
    steps = [
        (x - before["params", name]).reshape(members, -1) for name, x in after["params"].items()
    ]
    return all(x.abs().amax(1).min() > 1e-6 for x in steps)


def code_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def shorten_scripts(monkeypatch):
    def short_collector(*args, **given):
        return Collector(*args, **given | {"frames_per_batch": 3, "total_frames": 6})

    rollout = GymEnv.rollout
    monkeypatch.setattr("torchrl.collectors.Collector", short_collector)
    monkeypatch.setattr(GymEnv, "rollout", lambda env, _, *x, **y: rollout(env, 20, *x, **y))


# The tutorial runs as a notebook.
PAGES = [ROOT / "README.md", *(x for x in sorted(ROOT.glob("docs/*.md")) if x.stem != "tutorial")]


@pytest.mark.slow(but=["coming-from"])
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.stem)
def test_the_code_in_a_page(page, tmp_path, monkeypatch):
    """Runs are cut short and nothing is compiled. The rest is as it is written."""
    if page.stem == "jax":
        pytest.importorskip("gymnax")
    monkeypatch.chdir(tmp_path)
    train, resume, jit = ta.train, ta.resume, ta.jit

    def short_train(*args, **given):
        run = train(*args, **given | {"steps": 1016, "backend": "traced"})
        assert "state" not in given or has_moved(given["state"], run.state)
        return run

    def short_resume(folder, **given):
        before, run = ta.load(folder), resume(folder, **given | {"steps": 1024})
        assert has_moved(before, run.state)
        return run

    monkeypatch.setattr(ta, "train", short_train)
    monkeypatch.setattr(ta, "resume", short_resume)
    monkeypatch.setattr(ta, "jit", lambda function: jit(function, "traced"))
    shorten_scripts(monkeypatch)
    names = {}
    for block in code_of(page):
        exec(compile(block, page.name, "exec"), names)
    assert isinstance(names["agent"], ta.Agent)


def test_the_manual_shows_the_ported_script():
    (shown,) = code_of(ROOT / "docs" / "coming-from.md")
    assert shown == (PORTING / "ported.py").read_text().partition('"""\n\n')[2]


@pytest.mark.slow
def test_the_port_learns_what_the_stock_script_does(monkeypatch):
    """The stock script is given the port's batches, and its noise."""
    shorten_scripts(monkeypatch)
    jit, forward, calls = ta.jit, SACLoss.forward, []

    def recording(function):
        update = jit(function, "traced")
        return lambda *args: calls.append(args) or update(*args)

    def with_the_ports_noise(loss, batch):
        with KeyedRandomness(calls.pop(0)[2]):
            return forward(loss, batch)

    monkeypatch.setattr(ta, "jit", recording)
    ported = runpy.run_path(str(PORTING / "ported.py"))
    assert len(calls) == 6
    assert has_moved(calls[0][0], ported["state"])
    monkeypatch.setattr(ReplayBuffer, "sample", lambda _: calls[0][1])
    monkeypatch.setattr(SACLoss, "forward", with_the_ports_noise)
    stock = runpy.run_path(str(PORTING / "stock.py"))
    assert not calls
    for found, expected in zip(*(x["loss"].parameters() for x in (ported, stock)), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_the_gain_is_measured_in_turns(tmp_path, monkeypatch, capsys):
    for name in ("stock", "ported"):
        (tmp_path / f"{name}.py").write_text(f"print('{name} ended')")
    main = runpy.run_path(str(PORTING / "gain.py"))["main"]
    clock = iter([0, 6, 0, 12, 0, 6, 0, 2, 0, 8, 0, 2])
    monkeypatch.setitem(main.__globals__, "perf_counter", lambda: next(clock))
    main(2, tmp_path)
    printed = capsys.readouterr().out
    assert re.findall(r"(\w+) ended", printed) == ["stock", "ported"] * 3
    assert printed.endswith("cache: 0.50\nGain afterwards: 3.50 (3.00 to 4.00)\n")


@pytest.mark.slow
def test_the_commands_that_continue_a_run(cli):
    """Those of training.md and offline.md, cut short."""
    text = "".join((ROOT / "docs" / name).read_text() for name in ("training.md", "offline.md"))
    quick = "--backend eager --eval-every 0 --batch-size 4"
    resuming = re.search(r"`trl-agents (resume .*) --steps \d+`", text)[1]
    online = re.search(r"`(--data .* --from offline)`", text)[1]
    for line in (
        f"train dqn CartPole-v1 --steps 20 --warmup 8 {quick} --out runs/mine",
        f"train sac Pendulum-v1 --steps 12 --warmup 8 {quick} --out expert",
        "collect expert --episodes 1 --max-steps 8 --out good",
        "collect expert --episodes 1 --max-steps 8 --policy random --out bad",
        f"train iql Pendulum-v1 --data good bad --steps 8 {quick} --out offline",
    ):
        assert not cli(line)[0]
    for line, first, second in (
        (f"{resuming} --steps 40", "runs/mine", "runs/mine"),
        (f"train iql Pendulum-v1 {online} --steps 8 {quick} --out online", "offline", "online"),
    ):
        before = ta.load(first)
        assert not cli(line)[0]
        assert has_moved(before, ta.load(second))


def test_the_docs_name_every_setting_and_export():
    text = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    settings = {name for recipe in SHIPPED_RECIPES for name in getattr(ta, recipe).schema.names}
    settings |= set(RunSettings.names())
    # A setting has a row of its own, and `ta.training` doesn't stand for `ta.train`.
    tables = (ROOT / "docs" / "settings.md").read_text().partition("\n## Presets")[0]
    assert settings - set(re.findall(r"^\| `(\w+)`", tables, re.MULTILINE)) == set()
    assert set(ta.__all__) - set(re.findall(r"(?<![\w.])ta\.(\w+)", text)) == set()
    assert all(getattr(ta, name) for name in ta.__all__)
