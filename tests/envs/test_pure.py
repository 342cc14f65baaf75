"""A user's pure environment: what the library adds to it, and the mistakes that it names."""

import json
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from PIL import Image
from torchrl.envs import GymEnv, PendulumEnv, SerialEnv, StepCounter, TransformedEnv

import trl_agents as ta

from helpers import KEY, assert_close, assert_same, last_checkpoint, metrics_of, small, stored
from pure_envs import Cards, Count, Walk

ONLY_COLLECT = {"warmup": 10**6, "backend": "traced"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "flags"),
    [
        (Count(3), [True, False]),
        (Count(9, max_episode_steps=3), [False, True]),
        (Count(3, max_episode_steps=3), [True, True]),
    ],
)
def test_automatic_reset_keeps_the_final_observation(env, flags):
    run = ta.train(small("dqn", env), env, steps=14, envs=2, log_every=6, **ONLY_COLLECT)
    rows = stored(run)[::2]
    assert rows["observation"].flatten().tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert rows["next", "observation"].flatten().tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert rows["next", "done"].flatten().tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert [rows["next", flag][2].item() for flag in ("terminated", "truncated")] == flags
    assert [(x["return"], x["length"], x["episodes"]) for x in run.metrics[:2]] == [
        (3, 3, 2),
        (3, 3, 4),
    ]


@pytest.mark.slow
def test_every_episode_step_and_seed_has_draws_of_its_own():
    run = ta.train(small("dqn", Walk), Walk, steps=135, envs=3, seeds=2, **ONLY_COLLECT)
    rows = run.replay.storage._storage[:135].reshape(-1)
    starts = rows.reshape(45, 6)[::20]["observation"].reshape(-1, 2)
    assert starts.abs().max() <= 0.1
    assert len(starts.unique(dim=0)) == 18
    wind = rows["next", "observation"] - rows["observation"] - 0.1 * (rows["action"][:, None] - 0.5)
    assert len(wind.round(decimals=6).unique(dim=0)) == 270


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "a2c"])
def test_nested_states_and_observations_with_masks_are_learned(name):
    agent = small(name, Cards, lr=0.01, gamma=0)
    settings = {"steps": 300, "warmup": 100} if name == "dqn" else {"steps": 4000}
    run = ta.train(agent, Cards, backend="traced", **settings)
    assert ta.evaluate(agent, run.state, Cards).mean() == 4


@pytest.mark.slow
def test_evaluation_plays_the_same_episodes_however_many_and_for_every_member():
    agent = small("dqn", Walk)
    states = torch.vmap(agent.init)(ta.random.split(KEY, 2))
    many = ta.evaluate(agent, states, Walk(), episodes=300)
    assert len(set(many[1])) == 300
    np.testing.assert_allclose(ta.evaluate(agent, states[1], Walk(), 3), many[1, :3], rtol=1e-5)
    assert ta.evaluate(agent, states[1], Walk(), 1, seed=1)[0] not in many
    counting = small("dqn", Count)
    assert ta.evaluate(counting, counting.init(KEY), Count(9), 2, max_steps=4).tolist() == [4, 4]


@pytest.mark.slow
def test_training_resuming_playing_filming_and_exporting_from_the_command_line(cli, tmp_path):
    train = "train ddpg pure/Pendulum-v1 --hidden 8 --noise ou --envs 2 --seeds 2 --warmup 10"
    train += " --lr-decay-updates 100"  # the preset's would depend on the steps
    often = "--log-every 10 --eval-every 20 --eval-episodes 1 --backend traced"
    for name, steps in (("whole", 60), ("parts", 26)):
        limit = "--env-kwargs max_episode_steps=9 g=2"
        assert cli(f"{train} {often} {limit} --steps {steps} --out {name}")[0] == 0
    assert cli("resume parts --steps 60")[0] == 0
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert last_checkpoint(whole).read_bytes() == last_checkpoint(parts).read_bytes()
    assert metrics_of(whole) == metrics_of(parts)
    assert "gamma = 0.98" in (whole / "config.toml").read_text()  # the original's preset
    with pytest.raises(ta.InputError, match="trained on a pure environment"):
        ta.resume(whole, env="Pendulum-v1")

    found = json.loads(cli("eval whole --env Pendulum-v1 --json --episodes 2")[1])["members"]
    kwargs = {"max_episode_steps": 9, "g": 2}
    expected = ta.evaluate(
        ta.load_agent(whole), ta.load(whole), "Pendulum-v1", 2, env_kwargs=kwargs
    )
    assert [member["returns"] for member in found] == expected.tolist()
    assert (
        "was trained on"
        in cli("eval whole --env MountainCarContinuous-v0 --env-kwargs max_episode_steps=2")[2]
    )

    assert cli("train dqn pure_envs:Walk --steps 5 --backend traced --out walk")[0] == 0
    assert cli("eval walk --video walk.gif")[0] == 0
    assert Image.open("walk.gif").n_frames == 21
    assert cli("export walk --out walk.pt2")[0] == 0
    assert torch.export.load("walk.pt2").module()(torch.zeros(3, 2)).shape == (3,)


@pytest.mark.slow
def test_a_sweep(cli, tmp_path):
    (tmp_path / "sweep.toml").write_text(
        'agent = "dqn"\nenv = "pure/CartPole-v1"\nsteps = 20\nwarmup = 10\nbackend = "traced"\n'
        "eval_every = 0\nepisodes = 2\n[grid]\nlr = [0.1, 0.01]\n"
    )
    status, table, _ = cli("sweep sweep.toml --jobs 1")
    assert (status, table.count("pure/CartPole-v1")) == (0, 2)


def test_a_team_trains_on_a_pure_task_and_plays_on_its_original(cli):
    pytest.importorskip("mpe2")
    short = "--hidden 8 --steps 60 --envs 2 --warmup 40 --eval-every 0 --backend traced"
    assert cli(f"train maddpg pure/simple_tag_v4 {short} --out run")[0] == 0
    assert ta.resume("run").metrics[-1]["return/agent"] is not None
    for more in ("--video tag.gif", "--env mpe2:simple_tag_v4"):
        member = json.loads(cli(f"eval run --json --episodes 2 {more}")[1])["members"][0]
        assert list(member["groups"]) == ["adversary", "agent"]


def test_a_stateless_torchrl_environment_steps_as_torchrl_does():
    stock = PendulumEnv()
    agent = small("ddpg", stock)
    training = ta.training(agent, stock, envs=3, warmup=100)
    state = ta.scan(lambda state, _: training.step(state), training.init(KEY), length=4)[0]
    rows = training.memory.as_buffer(state["memory"])[:12]
    assert len(rows["th"][:3].unique()) == 3
    expected = stock.step(rows.exclude("next").clone())["next"]
    assert_close(
        rows["next"].select("th", "thdot", "reward"), expected.select("th", "thdot", "reward")
    )

    for env in (
        ta.Env.from_torchrl(stock, max_episode_steps=4),
        ta.Env.from_torchrl(TransformedEnv(PendulumEnv(), StepCounter(4))),
    ):
        run = ta.train(agent, env, steps=8, seeds=2, **ONLY_COLLECT)
        assert (run.metrics[-1]["length"], run.metrics[-1]["episodes"]) == (4, 2)
        assert not run.replay[:8]["next", "terminated"].any()
    with pytest.raises(ta.InputError, match="only if it is stateless"):
        ta.training(small("dqn", GymEnv("CartPole-v1")), GymEnv("CartPole-v1"))


def test_a_batched_torch_environment_from_a_factory_has_several_seeds():
    def make():
        return SerialEnv(2, lambda: GymEnv("CartPole-v1"))

    agent, settings = small("dqn", make), {"steps": 40, "warmup": 30, "backend": "traced"}
    many, alone = (
        ta.train(agent, make, seeds=2, **settings),
        ta.train(agent, make, seed=1, **settings),
    )
    assert_same(many.replay.storage._storage[:40, 1], stored(alone).exclude("index"))
    assert_close(many.state[1], alone.state)
    returns = ta.evaluate(agent, many.state, make, 3)
    assert returns[1].tolist() == ta.evaluate(agent, many.state[1], make, 3).tolist()
    with pytest.raises(ta.InputError, match="Pass a function"):
        ta.train(agent, make(), seeds=2, **settings)


def broken(**methods):
    return type("Broken", (Walk,), methods)()


def branching(self, place, action, key):
    if action == 1:
        place = place * 0.5
    return place, place, 0.0, False


def counting(self, place, action, key):
    self.time = getattr(self, "time", 0) + 1
    return place, place, 0.0, self.time >= 200


def drifting(self, place, action, key):
    return place + 0.02, place + 0.02, 0.0, False


MISTAKES = {
    "branch": ({"step": branching}, r"test_pure\.py:\d+ \(if action == 1:\).*torch\.where"),
    "shape": (
        {"step": lambda self, x, a, key: (x, x[:1], 0.0, False)},
        r"'observation' of Broken has shape \[1\], where its space says \[2\]",
    ),
    "reward": (
        {"step": lambda self, x, a, key: (x, x, x, False)},
        r"'reward' of Broken\.step must be one value, not of shape \[2\]",
    ),
    "state": (
        {"step": lambda self, x, a, key: ({"place": x}, x, 0.0, False)},
        "state of Broken must keep its structure",
    ),
    "type": ({"step": lambda self, x, a, key: (x.double(), x, 0.0, False)}, "must keep its type"),
    "result": ({"step": lambda self, x, a, key: (x, x)}, r"must return \(state, observation, rew"),
    "raises": ({"step": lambda self, x, a, key: x[5]}, r"raised IndexError.*test_pure\.py"),
    "counter": ({"step": counting}, r"'Broken\.time' is hidden state"),
    "wrapped counter": (
        {
            "__init__": lambda self: setattr(self, "inner", SimpleNamespace()),
            "step": lambda self, *arguments: counting(self.inner, *arguments),
        },
        r"'SimpleNamespace\.time' is hidden state",
    ),
    "rare draw": (
        {"step": lambda self, x, a, key: (x, x, float(random.random() < 1e-9), False)},
        "Broken isn't pure.*Python's global generator",
    ),
    "plain class": (
        {"reset": lambda self, key: (SimpleNamespace(place=torch.zeros(2)), torch.zeros(2))},
        "state of Broken has a SimpleNamespace",
    ),
    "text": (
        {
            "reset": lambda self, key: ({"mode": "a"}, torch.zeros(2)),
            "step": lambda self, x, a, key: ({"mode": "b"}, torch.zeros(2), 0.0, False),
        },
        "has a str at 'mode' that changes",
    ),
    "info": (
        {"step": lambda self, x, a, key: (x, x, 0.0, False, {"discount": x[0]})},
        r"'truncated' of Broken\.step must be a tensor or a number, not a dict",
    ),
    "swapped": ({"step": lambda self, x, a, key: (x, x, False, x[0])}, "must be true or false"),
    "poisson": (
        {"step": lambda self, x, a, key: (x, x, torch.poisson(x[0].abs()), False)},
        r"no draw for aten\.poisson\)\.$",
    ),
    "numpy": (
        {"reset": lambda self, key: (torch.tensor(np.random.rand(2)).float(), torch.zeros(2))},
        "Broken isn't pure.*NumPy's global generator",
    ),
    "clock": (
        {"reset": lambda self, key: (torch.tensor(time.perf_counter_ns()), torch.zeros(2))}
        | {"step": lambda self, x, a, key: (x, torch.zeros(2), 0.0, False)},
        "Broken isn't pure.*time.perf_counter_ns",
    ),
    "clock under another name": (
        {"reset": lambda self, key: (torch.tensor(vars(time)["time_ns"]()), torch.zeros(2))}
        | {"step": lambda self, x, a, key: (x, torch.zeros(2), 0.0, False)},
        r"Two equal calls of Broken\.reset differ",
    ),
    "in place": (
        {"step": lambda self, x, a, key: (x.mul_(0.5), x, 0.0, False)},
        "changes its input",
    ),
    "outside": (
        {"step": drifting, "max_episode_steps": 100},
        r"'observation' of Broken was NaN, infinite or outside Box\(-1",
    ),
    "choice": (
        {
            "observation_space": Discrete(3),
            "reset": lambda self, key: (0, 0),
            "step": lambda self, n, a, key: (n + 1, n + 1, 0.0, False),
        },
        r"outside Discrete\(3\)",
    ),
    "nan": (
        {"step": lambda self, x, a, key: (x, x, x[0] / 0 * 0, False)},
        "'reward' of Broken was NaN",
    ),
}


@pytest.mark.slow(but=["text"])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_wherever_the_environment_is_used(name):
    methods, message = MISTAKES[name]
    agent = small("dqn", env := broken(**methods))
    for use in (
        lambda: ta.training(agent, env),
        lambda: ta.check(agent, env),
        lambda: ta.train(agent, env, steps=100, **ONLY_COLLECT),
        lambda: ta.evaluate(agent, agent.init(KEY), env),
    ):
        with pytest.raises((ta.InputError, ta.RunError), match=message):
            use()


@pytest.mark.slow
def test_a_late_fault_stops_a_run_before_it_is_saved_and_shows_in_a_scan(tmp_path):
    env = broken(step=drifting, max_episode_steps=None, observation_space=Box(-5, 5, (2,)))
    agent, often = small("dqn", env), {"checkpoint_every": 100, "eval_every": 0}
    with pytest.raises(ta.RunError, match="between steps 200 and 300"):
        ta.train(agent, env, steps=400, out=tmp_path, **often, **ONLY_COLLECT)
    assert "000200" in last_checkpoint(tmp_path).name
    training = ta.training(agent, env)
    history = ta.scan(lambda state, _: training.step(state), training.init(KEY), length=300)[1]
    assert history["env_fault"][[240, 260]].tolist() == [False, True]


def test_check_passes_a_sound_one_and_options_that_cannot_apply_are_named(tmp_path):
    agent = small("dqn", Walk)
    sound = Walk()
    sound.grid, sound.order = np.asarray(["SFF", "FHG"], dtype="c"), np.arange(4.0)[::-1]
    assert ta.check(agent, sound)[:2] == ["environment", "purity"]
    with pytest.raises(ta.InputError, match="workers would have no effect"):
        ta.train(agent, Walk(), steps=1, workers=2, backend="eager")
    with pytest.raises(ta.InputError, match="has no info"):
        ta.train(agent, Walk(), mask_from_info=True)
    with pytest.raises(ta.InputError, match="render_mode"):
        ta.train(small("dqn"), "pure/CartPole-v1", env_kwargs={"render_mode": "human"})
    with pytest.raises(ta.InputError, match="needs a Gymnasium space as its action_space"):
        ta.dqn(broken(action_space=2))
    counting = small("dqn", Count)
    with pytest.raises(ta.InputError, match=r"Count\.render"):
        ta.evaluate(counting, counting.init(KEY), Count(), video=tmp_path / "count.gif")
