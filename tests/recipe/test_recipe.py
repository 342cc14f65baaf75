"""A user's recipe has all that a shipped one has, and a run folder knows which one made it."""

import ast
import importlib
import json
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trl_agents as ta
from trl_agents._base.naming import SHIPPED_RECIPES
from trl_agents._tools.plot.curves import read_curves

from helpers import KEY, assert_close, assert_same, config_of

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "trl_agents" / "recipes"
QUICK = "--steps 12 --warmup 8 --batch-size 4 --eval-every 0 --backend eager"
OWN = '''
import enum
from dataclasses import dataclass, field
from typing import Literal

import trl_agents as ta
from torchrl.objectives import SoftUpdate


class Mood(enum.Enum):
    Calm = 1
    Wild = 2


@dataclass(frozen=True)
class Settings:
    lr: float = 1e-3
    bonus: float = 0.0
    width: int = 4
    repeat: int = 1
    unused: float = 1.0
    rate: float = ta.setting(0.1, "Moves the target by 100% [bold] of this.", low=0, vary=True)
    note: str = "None Yet"
    tags: list[str] = field(default_factory=list)
    limit: int | None = None
    size: Literal[1, "Two"] = 1
    mood: Mood = Mood.Calm


@ta.recipe
def my_dqn(env, s: Settings) -> ta.Agent:
    """A DQN of my own."""
    policy = ta.networks.q_actor(env, ta.networks.Trunk(env, [s.width]))
    loss = ta.losses.dqn_loss(policy)
    loss.about = s.note, s.tags, s.limit, s.size, s.mood

    def add_bonus(state, batch, key):
        batch["next", "reward"] += s.bonus
        return state, batch

    phase = ta.Phase(None, None, ta.optim.adam(s.lr), repeat=s.repeat)
    return ta.compose(env=env, policy=policy, loss=loss, updater=SoftUpdate(loss, tau=s.rate),
                      phases=[ta.Stage(add_bonus), phase], weights="fresh")


def plain(*args, **kwargs):
    open("called", "w").close()
'''


@pytest.fixture
def module(cli, monkeypatch):
    """Writes a module into the folder that commands run in."""
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # it can hide an edit in the same second
    before = set(sys.modules)
    sys.path.append(str(Path.cwd()))

    def write(name, text):
        Path(f"{name}.py").write_text(text)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()

    write("mine", OWN)
    yield write
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in ("mine", "copied", "runs", "broken"):
            del sys.modules[name]


def edit_config(folder, old, new):
    file = Path(folder, "config.toml")
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def task_for(recipe):
    if not recipe.experience.needs_env:
        Path("images").mkdir()
        for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 4, 4))):
            Image.fromarray(pixels.astype(np.uint8)).save(f"images/{number}.png")
        return "images --batch-size 2 --latent 2 --critic-steps 1"
    env = "pure/simple_spread_v4" if recipe.for_groups else "Pendulum-v1"
    env = "CartPole-v1" if recipe.name in ("dqn", "pqn") else env
    env += " --env-kwargs continuous_actions=false" * (recipe.name == "qmix")
    learning = (
        "--envs 2 --rollout 2" if recipe.experience.on_policy else "--warmup 3 --batch-size 4"
    )
    return f"{env} {learning} --eval-every 0" + " --epochs 1 --minibatches 1" * (
        recipe.name.endswith("ppo")
    )


@pytest.mark.slow(but=["a2c", "wgan"])
@pytest.mark.parametrize("name", SHIPPED_RECIPES)
def test_a_renamed_copy_of_a_shipped_recipe_trains_resumes_and_evaluates(name, cli, module):
    module("copied", (RECIPES / f"{name}.py").read_text().replace(f"def {name}(", "def renamed("))
    recipe = getattr(ta, name)
    flags = f"{task_for(recipe)} --hidden 4 --no-preset --backend eager"
    assert cli(f"train copied:renamed {flags} --steps 4 --out copy")[0] == 0
    assert cli("resume copy --steps 8")[0] == 0
    assert cli(f"train {name} {flags} --steps 8 --out shipped")[0] == 0
    assert config_of("copy")["agent"] == "copied:renamed"
    assert ta.load("copy")["counters", "updates"] >= 2
    assert_same(ta.load("copy"), ta.load("shipped"))
    ours, theirs = (cli(f"eval {x} --episodes 1 --max-steps 5 --json") for x in ("copy", "shipped"))
    if recipe.experience.needs_env:
        assert json.loads(ours[1])["members"] == json.loads(theirs[1])["members"]
    else:
        assert "learned from data" in ours[2]


@pytest.mark.parametrize(
    "file",
    [*sorted(RECIPES.glob("[!_]*.py")), *sorted((ROOT / "examples" / "papers").glob("*.py"))],
    ids=lambda file: file.stem,
)
def test_recipes_and_papers_use_only_public_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom) and "trl_agents" in ast.unparse(node):
            assert ast.unparse(node) == "import trl_agents as ta"
        elif isinstance(node, ast.Attribute) and re.fullmatch(r"ta(\.\w+){1,2}", ast.unparse(node)):
            owner = ta if isinstance(node.value, ast.Name) else getattr(ta, node.value.attr)
            assert node.attr in getattr(owner, "__all__", ["Settings"]), ast.unparse(node)


@pytest.mark.slow
def test_its_settings_are_flags_and_survive_the_run_folder(cli, module):
    status, text, _ = cli("train mine:my_dqn --help")
    words = " ".join(re.sub(r"[│╭╮╰╯─]", " ", text).split())
    assert status == 0
    assert "--rate X Moves the target by 100% [bold] of this. (default: 0.1)" in words
    assert "--size {1,Two}" in words
    given = ["--note", "Keep, As Is", "--tags", "A b", "c,d", "--size", "two", "--mood", "wild"]
    assert cli(f"train mine:my_dqn CartPole-v1 {QUICK} --lr 3e-4 --limit 7 --out a", *given)[0] == 0
    assert cli("train mine:my_dqn CartPole-v1 --config a/config.toml --limit none --out b")[0] == 0
    mine = sys.modules["mine"]
    expected = {"lr": 3e-4, "note": "Keep, As Is", "tags": ["A b", "c,d"], "size": "Two"}
    for folder, limit in (("a", 7), ("b", None)):
        found = ta.load_agent(folder).traits.origin.settings
        assert found == mine.Settings(**expected, mood=mine.Mood.Wild, limit=limit)
    agent = pickle.loads(pickle.dumps(mine.my_dqn("CartPole-v1", lr=3e-4)))
    run = ta.train(agent, "CartPole-v1", steps=12, warmup=8, batch_size=4, backend="eager")
    assert_same(run.state, ta.load("a"))


@pytest.mark.slow
def test_it_sweeps_exports_and_benchmarks(cli, module):
    Path("sweep.toml").write_text(
        'agent = "mine:my_dqn"\nenv = "CartPole-v1"\nsteps = 12\nwarmup = 8\nepisodes = 1\n'
        'backend = "traced"\neval_every = 0\n[grid]\nrate = [0.1, 0.2]\nbonus = [0.0, 1.0]\n'
    )
    assert cli("sweep sweep.toml --out sweep --jobs 1")[0] == 0
    folders = sorted(file.parent for file in Path("sweep").glob("*/config.toml"))
    assert sorted(config_of(folder)["bonus"] for folder in folders) == [0, 1]
    assert [config_of(folder)["vary"] for folder in folders] == [{"rate": [0.1, 0.2]}] * 2
    assert cli(f"export {folders[0]} --member 1 --out policy.pt2")[0] == 0
    assert Path("policy.pt2").stat().st_size
    flags = (
        "--seconds 0.05 --rounds 1 --warmup 8 --backend eager --skip compile floor score process"
    )
    result = json.loads(cli(f"benchmark mine:my_dqn CartPole-v1 --json {flags}")[1])["workloads"][0]
    assert result["workload"] == "mine:my_dqn CartPole-v1"
    ours, stock, *_ = result["contenders"].values()
    assert (ours["times_torchrl"] > 0, stock.get("without")) == (True, None)  # with its stage


def test_a_plain_number_varies_if_it_is_in_the_state(module):
    my_dqn = importlib.import_module("mine").my_dqn

    def train(agent, **more):
        return ta.train(agent, "CartPole-v1", steps=14, warmup=8, backend="traced", **more)

    agent = my_dqn("CartPole-v1")
    run = train(agent, vary={"lr": [1e-3, 1e-1]})
    assert_close(run.state[1], train(my_dqn("CartPole-v1", lr=0.1)).state, atol=2e-4)
    for name, cause in (
        ("bonus", "into its code"),
        ("repeat", "into its code"),
        ("width", "sizes"),
    ):
        with pytest.raises(ta.InputError, match=f"Can't vary '?{name}.*{cause}"):
            train(agent, vary={name: [2, 3]})
    with pytest.raises(ta.InputError, match=r"Can't vary 'unused'.*gives the same agent"):
        train(agent, vary={"unused": [1, 2]})


def test_an_edited_copy_is_never_loaded_as_the_shipped_recipe(cli, module):
    edited = (RECIPES / "dqn.py").read_text().replace("double=s.double", "double=False")
    module("copied", edited)
    assert cli(f"train copied:dqn CartPole-v1 {QUICK} --out run")[0] == 0
    assert not ta.load_agent("run").learning.loss.double_dqn
    module("copied", edited.replace("double=False", "double=not False"))
    assert "The code of the agent has changed since" in cli("eval run --episodes 1")[2]
    Path("copied.py").unlink()
    del sys.modules["copied"]
    status, _, message = cli("eval run")
    assert (status, "there is no module copied" in message) == (2, True)
    shipped = ta.dqn("CartPole-v1", preset=False)
    with pytest.raises(ta.InputError, match="changed_code"):
        ta.resume("run", shipped, steps=14)
    assert ta.resume("run", shipped, steps=14, changed_code=True).steps == 14


def test_its_file_of_presets_is_named(cli, module):
    command = "train mine:my_dqn CartPole-v1 --steps 2 --backend eager --eval-every 0"
    assert "none in presets/my_dqn.toml fits" in cli(command)[1]
    Path("presets").mkdir()
    Path("presets/my_dqn.toml").write_text("[CartPole-v1]\nbonuz = 1")
    del sys.modules["mine"]
    assert re.search(r"my_dqn\.toml: Unknown setting 'bonuz'", cli(command)[2])


@pytest.mark.slow
def test_a_scripts_recipe_is_found_by_the_scripts_name(cli, module):
    guard = '\nif __name__=="__main__":\n    ta.train(my_dqn("CartPole-v1"), "CartPole-v1", '
    module("copied", OWN + guard + 'steps=4, backend="eager", eval_every=0, out="run")\n')
    subprocess.run([sys.executable, "copied.py"], check=True)
    assert config_of("run")["agent"] == "copied:my_dqn"
    assert cli("eval run --episodes 1")[::2] == (0, "")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my_dqn", "own is named as module:function"),
        ("nowhere:my_dqn", "there is no module nowhere"),
        ("mine:my_dq", "Did you mean 'my_dqn'"),
        ("mine.py:my_dqn", "as for `import`: mine:my_dqn"),
        ("mine:", "must be module:name"),
        ("mine:plain", "not a recipe"),
        ("broken:x", r"No module named 'absent', at .*broken.py:1"),
    ],
)
def test_a_recipe_that_is_not_found(name, message, cli, module):
    module("broken", "import absent")
    status, _, errors = cli(f"train {name} CartPole-v1")
    assert status == 2
    assert re.search(message, errors)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('agent = "dqn"', 'agent = "{}"'),
        ('env = "CartPole-v1"', 'env = "{}"'),
        ("wrappers = []", 'wrappers = ["{}"]'),
        ("wrappers = []", 'wrappers = ["gymnasium.wrappers:TimeLimit({})"]'),
        ("wrappers = []", 'network = "{}"'),
    ],
)
def test_a_name_in_a_run_folder_is_called_only_if_it_is_of_its_kind(old, new, cli, module):
    assert cli(f"train dqn CartPole-v1 {QUICK} --out original")[0] == 0
    for name in ("mine:plain", "runs.run.inside:plain", "open('called', 'w')"):
        shutil.copytree("original", "runs/run", dirs_exist_ok=True)
        Path("runs/run/inside.py").write_text(f"{OWN}\nplain()")
        importlib.invalidate_caches()
        edit_config("runs/run", old, new.format(name))
        for command in ("eval", "resume --steps 20", "export --out policy.pt2"):
            status, _, message = cli(command, "runs/run")
            assert (status, "error: " in message, Path("called").exists()) == (
                2,
                True,
                False,
            )


def test_a_folder_from_before_a_setting_existed_is_plotted_with_newer_ones(cli):
    for seed in (0, 1):
        cli(f"train dqn CartPole-v1 {QUICK} --no-preset --seed {seed} --out runs/{seed}")
    edit_config("runs/0", "wrappers = []\n", "")
    edit_config("runs/0", "layer_norm = false\n", "")
    assert [sorted(c.seeds) for c in read_curves([Path("runs")], "step", "loss")] == [[0, 1]]


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("batch_size: int = 4", "setting of every run"),
        ("env: str = ''", "'env' is taken"),
        ("N: int = 4", "lower case"),
        ("lr: float", "needs a default"),
        ("count: int = 0.5", "count must be a whole number"),
    ],
)
def test_settings_that_cannot_be_flags(field, message):
    names = {"dataclass": dataclass}
    exec(f"@dataclass\nclass Settings:\n    {field}\ndef build(env, s: Settings): ...", names)
    with pytest.raises(ta.InputError, match=message):
        ta.recipe(names["build"])


def test_a_recipe_that_is_not_what_it_says():
    with pytest.raises(ta.InputError, match="Settings is a dataclass"):
        ta.recipe(lambda env, s: None)
    with pytest.raises(ta.InputError, match="must return an agent, not NoneType"):
        ta.recipe(lambda env: None)("CartPole-v1")
    with pytest.raises(ta.InputError, match="learns_from='rollouts'"):
        ta.recipe(learns_from="replay")(lambda env: ta.ppo(env))("CartPole-v1")
    wrapped = ta.recipe(lambda env: ta.ppo(env, lr=0.1))("CartPole-v1")
    assert wrapped.traits.run_defaults == {"rollout": 64}
    assert_same(wrapped.init(KEY), ta.ppo("CartPole-v1", lr=0.1, preset=False).init(KEY))


def test_a_new_default_is_never_passed_over():
    class Undecorated(ta.ppo.Settings):
        lr: float = 1e-5

    @dataclass(frozen=True)
    class Untyped(ta.ppo.Settings):
        lr = 1e-5

    for kind, message in ((Undecorated, "needs @dataclass"), (Untyped, "lr needs its type")):

        def build(env, s: kind): ...

        with pytest.raises(ta.InputError, match=message):
            ta.recipe(build)


def test_flags_may_come_first_and_a_default_may_be_infinite(cli, module):
    module("mine", OWN.replace("unused: float = 1.0", "unused: float = float('inf')"))
    assert cli(f"train {QUICK} mine:my_dqn CartPole-v1 --width 3 --out run")[0] == 0
    settings = ta.load_agent("run").traits.origin.settings
    assert (settings.width, settings.unused) == (3, float("inf"))
    assert "each action needs Discrete actions" in cli("train mine:my_dqn Pendulum-v1")[2]


@pytest.mark.slow
def test_a_recipes_wrappers_hold_wherever_its_agent_plays(cli, module):
    wrappers = [f"gymnasium.wrappers:{x}" for x in ("TimeLimit(3)", "FrameStackObservation(2)")]
    module(
        "mine", OWN.replace("@ta.recipe", f"@ta.recipe(run={ {'wrappers': wrappers, 'steps': 9} })")
    )
    agent = importlib.import_module("mine").my_dqn("CartPole-v1")
    assert ta.evaluate(agent, agent.init(KEY), "CartPole-v1", 2).tolist() == [3, 3]
    assert "purity" in ta.check(agent, "CartPole-v1")
    Path("sweep.toml").write_text('agent = "mine:my_dqn"\nenv = "CartPole-v1"\nbackend = "eager"')
    assert cli("sweep sweep.toml --out sweep --jobs 1")[0] == 0
    result = json.loads(next(Path("sweep").glob("*/result.json")).read_text())
    assert (result["asked"]["steps"], set(result["members"][0]["returns"])) == (9, {3})
