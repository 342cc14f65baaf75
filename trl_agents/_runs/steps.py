"""The two pure steps of the training loop, each for one member: acting and learning."""

import torch
from tensordict import TensorDict
from torch import Tensor

from trl_agents import random
from trl_agents._agent.agent import Agent
from trl_agents._parts.actions import Actions
from trl_agents._runs.population import as_nest
from trl_agents._transforms.tree import Nest
from trl_agents.memory._base import Batches

ACT, WARM_UP, SAMPLE, UPDATE = range(4)  # each member has a key for each


def member_keys(seed: int) -> random.Key:
    return random.split(random.key(seed), 4)


def act(agent: Agent, own: Nest) -> Nest:
    """Fills "taken", which is stored, and "action", which goes to the environments."""
    actions, steps = _actions(agent), own["state"]["counters"]["steps"]
    state, step = agent.act(
        TensorDict(own["state"], []), _observation(own), random.fold_in(own["keys"][ACT], steps)
    )
    if "warmup" in own:
        key = random.fold_in(own["keys"][WARM_UP], steps)
        drawn = agent.warm_up_action(step, key)
        step["action"] = torch.where(steps < own["warmup"], drawn, step["action"])
    taken = as_nest(step.select(*agent.traits.stored, strict=False))
    return {"state": as_nest(state), "taken": taken, "action": actions.playable(step["action"])}


def act_greedily(agent: Agent, own: Nest) -> Nest:
    state = TensorDict(own["state"], [])
    key = random.fold_in(own["keys"][ACT], own["clock"])
    _, step = agent.act(state, _observation(own), key, explore=False)
    return {"action": _actions(agent).playable(step["action"]), "clock": own["clock"] + 1}


def learn(agent: Agent, memory: Batches, own: Nest) -> tuple[Nest, dict[str, Tensor]]:
    """The changes that one update makes, and its scalar metrics."""
    state = own["state"]
    updates = state["counters"]["updates"]
    sample_key, update_key = (random.fold_in(own["keys"][use], updates) for use in (SAMPLE, UPDATE))
    # Memory stays beside the environments, on the CPU, and only the batch goes to the device.
    batch = memory.batch(own["memory"], state.get("hyper", {}), sample_key.cpu())
    on_device = batch.exclude("index").apply(lambda leaf: leaf.to(updates.device))
    state, metrics = agent.update(TensorDict(state, []), on_device, update_key)
    changes = {"state": as_nest(state), "memory": memory.revised(own["memory"], batch, metrics)}
    return changes, {name: value for name, value in sorted(metrics.items()) if not value.ndim}


def learn_and_tally(agent: Agent, memory: Batches, own: Nest) -> Nest:
    """Also adds up each metric, and notes the step at which it first wasn't finite."""
    changes, metrics = learn(agent, memory, own)
    steps, tally = own["state"]["counters"]["steps"], own["tally"]
    values = torch.stack([value.float() for value in metrics.values()])
    settled = values.isfinite() | (tally["broke_at"] > 0)
    broke_at = torch.where(settled, tally["broke_at"], steps)
    return changes | {"tally": {"totals": tally["totals"] + values, "broke_at": broke_at}}


def _actions(agent: Agent) -> Actions:
    assert agent.traits.actions is not None
    return agent.traits.actions


def _observation(own: Nest) -> TensorDict:
    observation = TensorDict(own["observation"], own["observation"]["is_init"].shape[:1])
    return observation.apply(lambda leaf: leaf.to(own["keys"].device))
