"""Starting a run from a state."""

import pytest

import trl_agents as ta

from helpers import KEY, assert_same, metrics_of, small

ENV = "Pendulum-v1"
IDLE = {"steps": 2, "backend": "eager"}  # within the warm-up, so no weight moves
SHORT = {"steps": 8, "warmup": 4, "batch_size": 4, "backend": "eager"}


@pytest.fixture(scope="module")
def trained():
    return ta.train(small("ddpg", noise="ou", normalize=True), ENV, seeds=2, envs=2, **SHORT)


def test_everything_or_the_weights_go_on(trained):
    agent, state = trained.agent, trained.state
    before = state.clone()
    for given, rows in ((state, [0, 1]), (state[1], [1, 1, 1])):
        run = ta.train(agent, ENV, state=given, seeds=len(rows), **IDLE)
        assert_same(
            run.state.exclude("noise", "counters"), state[rows].exclude("noise", "counters")
        )
        assert (run.steps, run.state["counters", "steps"][0]) == (2, 10)
    light = ta.train(agent, ENV, state=state[0], weights_only=True, **IDLE).state
    assert_same(light.select("params", "normalizer"), state[0].select("params", "normalizer"))
    assert_same(light["optimizers"], agent.init(KEY)["optimizers"])
    assert light["counters", "updates"] == 0
    assert_same(state, before)


def test_from_a_first_state_it_is_the_ordinary_run():
    agent = small("ddpg")
    warm, plain = (ta.train(agent, ENV, **SHORT, **x) for x in ({"state": agent.init(KEY)}, {}))
    assert_same(warm.state, plain.state)


def test_the_agents_numbers_hold_and_those_that_the_run_varies(trained):
    agent = small("ddpg", noise="ou", normalize=True, gamma=0.5)
    run = ta.train(agent, ENV, state=trained.state[0], **SHORT)
    assert run.state["hyper", "gamma"].item() == 0.5
    assert run.metrics[0]["updates"] == 8
    run = ta.train(agent, ENV, state=trained.state[0], vary={"tau": [0.25, 0.5]}, **IDLE)
    assert run.state["hyper", "tau"].tolist() == [0.25, 0.5]
    assert run.state["hyper", "gamma"].tolist() == [0.5, 0.5]


def test_a_state_that_does_not_fit_is_refused(trained):
    with pytest.raises(ta.InputError, match="has 2 members, and the run 3"):
        ta.train(trained.agent, ENV, state=trained.state, seeds=3, **IDLE)
    with pytest.raises(ta.InputError, match=r"another agent's: for 'params\..* it has \["):
        ta.train(
            small("ddpg", noise="ou", normalize=True, hidden=(4, 4)),
            ENV,
            state=trained.state[0].exclude("optimizers"),
            weights_only=True,
            **IDLE,
        )
    with pytest.raises(ta.InputError, match="another agent's"):
        ta.train(small("sac"), ENV, state=trained.state[0], **IDLE)
    with pytest.raises(ta.InputError, match="needs a `state`"):
        ta.train(trained.agent, ENV, weights_only=True, **IDLE)


def test_from_a_folder_and_resumed_from_before_any_step(cli, tmp_path):
    short = "--steps 8 --warmup 4 --backend eager --eval-every 0 --keep 0"
    assert cli(f"train ddpg {ENV} --hidden 4 --seeds 2 {short} --out first")[0] == 0
    onward = f"train ddpg {ENV} --from first --from-member 1 --lr 0.5 --max-grad-norm 1 --seeds 3"
    onward += " --lr-decay-updates 100"
    assert cli(f"{onward} {short} --out second")[::2] == (0, "")
    start = ta.load("second", checkpoint="step:0")
    assert_same(start[2]["params"], ta.load("first")[1]["params"])
    assert start["hyper", "loss_actor.lr"].tolist() == [0.5] * 3
    again = ta.resume("second", checkpoint="step:0", out="again")
    assert_same(again.state, ta.load("second"))
    assert metrics_of(tmp_path / "again") == metrics_of(tmp_path / "second")
    for mistake, words in (
        (f"sac {ENV} --from first", "a run of ddpg, not of sac"),
        (f"ddpg {ENV} --from nowhere", "nowhere"),
        (f"ddpg {ENV} --from first --from-member 2", "no member 2"),
        (f"ddpg {ENV} --from first --from-checkpoint step:1_", "not 'step:1_'"),
        (f"ddpg {ENV} --weights-only", "need --from"),
    ):
        status, _, errors = cli(f"train {mistake}")
        assert (status, words in errors) == (2, True)


@pytest.mark.slow
def test_target_noise_is_one_of_the_agents_numbers(cli):
    def noise_of(state):
        return state["buffers", "policy_noise"].flatten().tolist()

    idle = "--steps 2 --backend eager --eval-every 0 --no-preset"
    assert cli(f"train td3 {ENV} --hidden 4 {idle} --out first")[0] == 0
    onward = f"train td3 {ENV} --from first --target-noise 0.5 {idle} --out second"
    assert cli(onward)[0] == 0
    assert noise_of(ta.load("second")) == [1.0]  # Pendulum's actions go up to 2

    agent, state = ta.td3(ENV, preset=False, hidden=(4,), target_noise=0.25), ta.load("second")
    assert noise_of(ta.train(agent, ENV, state=state, weights_only=True, **IDLE).state) == [0.5]
    varied = ta.train(agent, ENV, state=state, vary={"target_noise": [0, 0.125]}, **IDLE)
    assert noise_of(varied.state) == [0, 0.25]
    assert noise_of(ta.train(agent, ENV, state=state, **IDLE).state) == [0.5]
