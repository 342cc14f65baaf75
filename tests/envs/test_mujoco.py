"""The pure MuJoCo tasks against Gymnasium's, and a robot of one's own against MuJoCo."""

import os
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats

import trl_agents as ta
from trl_agents._envs.batch import Seeds
from trl_agents._envs.physics import simulator
from trl_agents._envs.physics.tasks import TASKS
from trl_agents._envs.source import source_of

from helpers import KEY

mujoco = pytest.importorskip("mujoco")

NAMES = [f"{task.__name__}-v5" for task in TASKS]
ROBOT = """
<mujoco>
  <option timestep="{timestep}"/>
  <worldbody>
    <geom name="floor" type="plane" size="9 9 1"/>
    <body name="puck" pos="0 0 0.1">
      <joint name="x" type="slide" axis="1 0 0" stiffness="{stiffness}"/>
      <joint type="slide" axis="0 0 1"/>
      <geom name="puck" type="box" size="0.1 0.1 0.1" mass="1"/>
    </body>
  </worldbody>
  <contact><pair geom1="floor" geom2="puck" friction="0.3 0.3 0 0 0"/></contact>
  <actuator><motor joint="x" gear="10" ctrlrange="-1 1"/></actuator>
</mujoco>
"""


class Puck(ta.envs.MuJoCo):
    max_episode_steps = 9

    def observation(self, data):
        return {"place": data.xpos[self.model.body("puck").id], "speed": data.qvel}

    def reward(self, data, action):
        return {"progress": data.qpos[0] - data.previous.qpos[0], "effort": -action.square().sum()}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where MuJoCo logs its warnings


@pytest.fixture
def model_file(tmp_path):
    def write(timestep=0.01, stiffness=0):
        (file := tmp_path / "puck.xml").write_text(
            ROBOT.format(timestep=timestep, stiffness=stiffness)
        )
        return file

    return write


def played_alike(name, steps, theirs_changed=None, hyper=(), **kwargs):
    """From each of Gymnasium's first states, with the same actions. Gives the episodes' ends."""
    theirs, source = gym.make(name, **kwargs), source_of(f"pure/{name}", kwargs | dict(hyper))
    ours, ends, data = source.env, [], None
    if theirs_changed:
        theirs_changed(theirs.unwrapped.model)
        mujoco.mj_setConst(theirs.unwrapped.model, theirs.unwrapped.data)
    assert ours.action_space == theirs.action_space
    assert source.time_limit == theirs.spec.max_episode_steps
    theirs.action_space.seed(0)
    for step in range(steps):
        if data is None:
            seen, _ = theirs.reset(seed=step)
            first = theirs.unwrapped.data
            data = ours.placed(torch.tensor(first.qpos), torch.tensor(first.qvel))
            np.testing.assert_allclose(ours.observation(data), seen, rtol=0, atol=1e-14)
        action = theirs.action_space.sample()
        seen, reward, terminated, truncated, info = theirs.step(action)
        data, *found = ours.step(data, torch.tensor(action), KEY)
        np.testing.assert_allclose(found[0], seen, rtol=0, atol=1e-14)
        assert (float(found[1]), bool(found[2])) == (pytest.approx(reward, abs=1e-6), terminated)
        if step % 50 == 0:
            numbers = {name: x for name, x in info.items() if np.ndim(x) == 0}
            reported = {name: float(ours.info(data)[name]) for name in numbers}
            assert reported == pytest.approx(numbers, abs=1e-6)
        if terminated or truncated:
            data, ends = None, [*ends, terminated]
    return ends


@pytest.mark.slow(but=["Hopper-v5"])
@pytest.mark.parametrize("name", NAMES)
def test_a_task_is_gymnasiums(name):
    assert played_alike(name, 1_005)


@pytest.mark.slow(but=["Ant-v5"])
@pytest.mark.parametrize(
    "name", ["Ant-v5", "Hopper-v5", "Humanoid-v5", "HumanoidStandup-v5", "Pusher-v5", "Swimmer-v5"]
)
def test_each_of_gymnasiums_arguments_is_honoured_or_refused(name):
    defaults = gym.make(name).unwrapped._ezpickle_args
    names = gym.envs.registration.load_env_creator(gym.spec(name).entry_point).__init__.__code__
    changes = {}
    for argument, x in zip(names.co_varnames[1:], defaults, strict=False):
        if isinstance(x, bool | int | float | tuple) and argument != "uph_cost_weight":
            other = (not x) if isinstance(x, bool) else x + 1 if isinstance(x, int) else None
            changes[argument] = other if other is not None else np.multiply(x, 0.9).tolist()
    assert len(changes) >= 4
    played_alike(name, 120, **changes)
    for refused in ("default_camera_config", "uph_cost_weight", "lazy_reset"):
        with pytest.raises(ta.InputError, match=f"takes no '{refused}'"):
            source_of(f"pure/{name}", {refused: 1})


@pytest.mark.slow(but=["Pusher-v5"])
@pytest.mark.parametrize("name", NAMES)
def test_episodes_start_as_gymnasiums_do(name):
    theirs, rows = gym.make(name).unwrapped, []
    for seed in range(400):
        theirs.reset(seed=seed)
        rows.append(theirs.state_vector())
    start = source_of(f"pure/{name}").env.start
    ours = torch.cat(ta.jit(torch.vmap(start), "traced")(ta.random.split(KEY, 400)), 1).numpy()
    radii = [np.hypot(*x[:, 2:4].T) for x in (ours, np.array(rows))]  # of Reacher's target
    for found, expected in [*zip(ours.T, np.transpose(rows), strict=True), radii]:
        assert stats.ks_2samp(found, expected).pvalue > 1e-5


def test_gravity_masses_and_friction_are_the_models():
    def change(model):
        model.opt.gravity[2] = -4.0
        model.body_mass[:] *= masses
        model.body_inertia[:] *= masses[:, None]
        model.geom_friction[:] *= 0.25

    masses = np.linspace(0.5, 2, 14)
    hyper = {"gravity": 4.0, "mass_scale": masses.tolist(), "friction_scale": 0.25}
    assert played_alike("Humanoid-v5", 100, change, hyper)


@pytest.mark.slow
@pytest.mark.parametrize("task", [ta.envs.Hopper, ta.envs.Ant])
def test_machine_code_steps_as_python_does_and_resets_only_at_an_end(task, monkeypatch):
    class Randomised(task):
        def adapt(self, state, key):
            factors = ta.random.uniform(key, (3,), 0.5, 1.5)
            return dict(zip(self.hyper, (9 * factors[0], *factors[1:]), strict=True))

    envs = source_of(Randomised(max_episode_steps=30)).open(Seeds((0,), 3))
    actions = ta.random.uniform(KEY, (100, 3, envs.rules.env.model.nu), -1, 1)
    first, calls, stock = envs.init(KEY), [], simulator.Simulator.step

    def counted(self, steps, *arrays):
        calls.append(steps)
        return stock(self, steps, *arrays)

    def play(first, actions):
        return ta.scan(envs.step, first, actions)

    monkeypatch.setattr(simulator.Simulator, "step", counted)
    last, outcomes = ta.jit(play, "traced")(first, actions)
    assert calls.count(0) == outcomes["next"]["done"].sum() >= 9
    assert len(last["hyper"]["gravity"].unique()) == 3
    (fast := ta.jit(play, "compiled"))(first, actions)
    calls.clear()
    torch.testing.assert_close(fast(first, actions), (last, outcomes), rtol=1e-3, atol=1e-3)
    assert not calls
    mujoco.mj_step(model := envs.rules.env.model, own := mujoco.MjData(model))
    assert own.timer[mujoco.mjtTimer.mjTIMER_STEP].duration > 0  # only our steps go untimed


def test_a_robot_of_ones_own_moves_as_its_model_does(model_file):
    env = pickle.loads(pickle.dumps(Puck(model_file(), frame_skip=3)))
    env.hyper["friction_scale"] = 2
    model = mujoco.MjModel.from_xml_path("puck.xml")
    model.pair_friction[:] *= 2
    plain, data = mujoco.MjData(model), env.placed(torch.zeros(2), torch.zeros(2))
    for _ in range(20):
        before, plain.ctrl[:] = plain.qpos[0], 1
        mujoco.mj_step(model, plain, 3)
        data, seen, reward, _ = env.step(data, torch.ones(1), KEY)
    assert seen["place"].tolist() == plain.body("puck").xpos.tolist()
    assert reward == pytest.approx(plain.qpos[0] - before - 1) != -1


@pytest.mark.slow
def test_a_robots_run_resumes_only_on_the_same_model(model_file, tmp_path):
    agent = ta.ppo(env := Puck(model_file()), hidden=(8,), epochs=1)
    settings = {"envs": 2, "rollout": 8, "backend": "traced", "progress": False}
    ta.train(agent, env, steps=32, info=["effort"], out=tmp_path / "run", **settings)
    for other in (Puck(model_file(), frame_skip=2), Puck(model_file(0.02))):
        with pytest.raises(ta.InputError, match="The code of the model has changed"):
            ta.resume(tmp_path / "run", agent, other, steps=64)
    (file := model_file()).write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert ta.resume(tmp_path / "run", agent, Puck(file), steps=64, progress=False).steps == 64


@pytest.mark.slow
def test_members_that_end_apart_adapt_only_at_their_own_ends(model_file):
    class Timed(Puck):
        hyper = {"steps": 1}

        def observation(self, data):
            return torch.cat([data.qpos, self.hyper["steps"][None]])

        def simulated(self, data, ctrl):
            return super().simulated(data, ctrl / 10)

        def terminated(self, data):
            return data.time > (self.hyper["steps"] - 0.5) * self.dt

        def adapt(self, state, key):
            return {"mass_scale": self.terminated(state).double()}  # 0 would be refused

    env, settings = Timed(model_file()), {"steps": 12, "warmup": 12, "backend": "traced"}
    terms, vary = ["progress", "effort"], {"env.steps": [1, 2]}
    run = ta.train(ta.ddpg(env, hidden=(4,)), env, vary=vary, step_info=terms, **settings)
    assert [row["length"] for row in run.metrics] == [1, 2]
    after = run.replay[:]["next"]
    torch.testing.assert_close(after["progress"] + after["effort"], after["reward"])


def test_an_edit_to_a_nested_include_makes_another_robot(model_file, tmp_path):
    motor = '<actuator><motor joint="x" gear="10" ctrlrange="-1 1"/></actuator>'
    (file := model_file()).write_text(file.read_text().replace(motor, '<include file="in/a.xml"/>'))
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.xml").write_text('<mujoco><include file="b.xml"/></mujoco>')
    found = []
    for gear in ("10", "20"):
        (tmp_path / "in/b.xml").write_text(f"<mujoco>{motor.replace('10', gear)}</mujoco>")
        found.append(Puck(file).definition())
    assert found[0] != found[1]


@pytest.mark.slow
def test_a_video_that_cannot_be_drawn_says_why_and_the_process_lives(tmp_path):
    script = """
import trl_agents as ta
agent = ta.a2c(env := "pure/Hopper-v5")
ta.evaluate(agent, agent.init(ta.random.key(0)), env, 1, max_steps=2, video="film.gif")
"""
    blind = {k: x for k, x in os.environ.items() if not k.endswith(("DISPLAY", "MUJOCO_GL"))}
    done = subprocess.run([sys.executable, "-c", script], env=blind, capture_output=True, text=True)
    assert done.returncode == 1 if sys.platform == "linux" else (tmp_path / "film.gif").exists()
    assert sys.platform != "linux" or "set MUJOCO_GL=egl" in done.stderr


def test_a_wrong_model_is_refused_with_its_cause(model_file, tmp_path):
    good = model_file().read_text()
    for text, words in [
        (good.replace("</body>", ""), "MuJoCo can't use .*puck.xml: .*(?i:line)"),
        (good.replace('joint="x" gear', 'joint="y" gear'), "MuJoCo can't use .*'y'"),
        (good.replace(' ctrlrange="-1 1"', ""), "each with a ctrlrange"),
        (good.replace("<option ", '<option><flag sleep="enable"/></option><option '), "sleep"),
    ]:
        (tmp_path / "puck.xml").write_text(text)
        with pytest.raises(ta.InputError, match=words):
            source_of(Puck("puck.xml"))
    with pytest.raises(ta.InputError, match=r"There is no model file .*pack\.xml"):
        Puck("pack.xml")
    (env := Puck(model_file())).model.opt.gravity[2] = 0
    with pytest.raises(ta.InputError, match="only there to be read"):
        env.reset(KEY)
    with pytest.raises(ta.InputError, match="mass_scale must be above 0"):
        source_of("pure/Hopper-v5", {"mass_scale": 0}).open(Seeds((0,), 1))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["traced", "compiled"])
def test_a_simulation_that_blows_up_ends_the_run(backend, model_file):
    env = Puck(model_file(0.01, 5e4), frame_skip=1, max_episode_steps=500)
    with pytest.raises(ta.RunError, match=r"The simulation broke down: .*unstable.*at step \d+"):
        ta.train(ta.a2c(env), env, steps=4_000, backend=backend, progress=False)
