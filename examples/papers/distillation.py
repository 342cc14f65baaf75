"""PPO with random network distillation (Burda et al., 2019): a bonus for the observations on which
a trained network still fails to imitate a fixed, random one. One critic values both rewards."""

from dataclasses import dataclass

import torch
import tyro
from gymnasium.spaces import Box, Discrete
from torch.func import functional_call, grad

import trl_agents as ta


def curiosity(size: int, scale: float, lr: float) -> ta.Stage:
    network, optimizer = ta.networks.mlp(size, 32), ta.optim.adam()

    def drawn():
        return {name: x.detach() for name, x in ta.networks.mlp(size, 32).named_parameters()}

    def init(key):
        student = drawn()
        return {"teacher": drawn(), "student": student, "optimizer": optimizer.init(student)}

    def errors(student, teacher, seen):
        guess, truth = (functional_call(network, weights, seen) for weights in (student, teacher))
        return (guess - truth).square().mean(-1, keepdim=True)

    def bonus(state, batch, key):
        own, seen = state["stages", "bonus"].to_dict(), batch["next", "observation"]
        error = errors(own["student"], own["teacher"], seen)
        batch["next", "reward"] += state["hyper", "bonus.scale"] * error / (error.std() + 1e-8)
        gradients = grad(lambda x: errors(x, own["teacher"], seen).mean())(own["student"])
        hyper = {n: torch.tensor(x) for n, x in optimizer.hyper.items()}
        own["student"], own["optimizer"] = optimizer.update(
            own["student"], gradients, own["optimizer"], hyper | {"lr": state["hyper", "bonus.lr"]}
        )
        return state.update({"stages": {"bonus": own}}), batch, {"novelty": error.mean()}

    return ta.Stage(bonus, init=init, hyper={"scale": scale, "lr": lr})


@dataclass(frozen=True)
class Settings(ta.ppo.Settings):
    bonus: float = ta.setting(0.1, "The bonus's deviation in each rollout.", vary=True)
    student_lr: float = ta.setting(0.01, "The imitating network's learning rate.", vary=True)


@ta.recipe(learns_from="rollouts", run={"rollout": 64})
def ppo_rnd(env: ta.Spaces, s: Settings) -> ta.Agent:
    if env.keys != ["observation"] or len(env.observation_space.shape or ()) != 1:
        raise ta.InputError("The bonus reads one vector. Wrap this in FlattenObservation.")
    actor, critic = s.make_networks(env)
    return ta.compose(
        env=env,
        policy=actor,
        loss=s.make_loss(actor, critic),
        phases=[
            curiosity(*env.observation_space.shape, s.bonus, s.student_lr),
            s.make_epochs(s.make_optimizer(s.lr)),
        ],
        normalize=s.normalize,
        normalize_returns=s.normalize_returns,
        weights=ta.networks.orthogonal,
    )


class Lock(ta.Env):
    """Of four actions, one leads a step on and the others a step back. Only the end is rewarded."""

    code = torch.tensor([2, 0, 3, 3, 1, 0, 2, 1, 1, 3, 0, 2, 3, 1, 0, 0, 2, 3, 1, 2, 0])
    observation_space, action_space, max_episode_steps = Box(0, 1, (21,)), Discrete(4), 30

    def reset(self, key):
        return torch.tensor(0), torch.eye(21)[0]

    def step(self, place, action, key):
        place = torch.where(action == self.code[place], place + 1, place - 1).clamp(0, 20)
        return place, torch.eye(21)[place], (place == 20).float(), torch.tensor(False)


def main(steps: int = 150_000, seeds: int = 5, backend: str = "auto"):
    from comparing import report  # here, so that the recipe can be copied alone

    env = Lock()
    for name, recipe in (("PPO with distillation", ppo_rnd), ("PPO", ta.ppo)):
        agent = recipe(env, preset=False, entropy_coeff=0.01)
        report(name, agent, env, steps=steps, seeds=seeds, backend=backend)


if __name__ == "__main__":
    tyro.cli(main)
